"""`audit`: run a model on a data set, rank the likely errors of its labels, and write the outputs."""

import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from threadpoolctl import threadpool_limits

from kindof.auditing.auditor import Auditor
from kindof.auditing.corrections import CORRECTED_DIRECTORY, write_corrected_dataset
from kindof.auditing.findings import (
    AUDIT_FILE,
    DECISIONS_FILE,
    FINDINGS_FILE,
    KINDS,
    LABELS_FILE,
    AuditInfo,
    Finding,
    Format,
    ImageLabels,
    read_findings,
    write_records,
)
from kindof.auditing.ranking import FindingQueue
from kindof.auditing.sheets import MAX_TILES, write_sheet
from kindof.auditing.source_labels import SNAPSHOT_DIRECTORY, save_snapshot
from kindof.auditing.store import STORE_DIRECTORY, QueryStore, get_store_path
from kindof.config.model_spec import SEEN_FILE
from kindof.data import Dataset, DataSource, Sample, load_fingerprints
from kindof.data.fingerprints import ImageRole, get_digest_prefix
from kindof.data.reader import InMemoryDataset
from kindof.data.writers import WRITERS
from kindof.discovery.store import open_database
from kindof.errors import KindofError, format_truncated_list
from kindof.inference.batch import ModelLike, load_detector
from kindof.inference.detector import Detector
from kindof.system import distributed
from kindof.system.filesystem import PathLike, list_files, lock_output_directory, stage_output_directory
from kindof.system.progress import log

SHEETS_DIRECTORY = "sheets"
_OUTPUT_NAMES = (
    AUDIT_FILE,
    FINDINGS_FILE,
    LABELS_FILE,
    DECISIONS_FILE,
    SHEETS_DIRECTORY,
    CORRECTED_DIRECTORY,
    SNAPSHOT_DIRECTORY,
)
_MAX_GROUP_SHEETS = 10
_MIN_APPLIED_CLASS_BOXES = 20
_MAX_IMAGE_OBJECTS = 10_000  # they are compared pairwise


@dataclass(frozen=True)
class AuditResult:
    output_directory: Path
    images: int  # the number of images audited
    counts: dict[str, int]  # the number of findings of each kind
    applied_counts: dict[str, int]  # those of them that the corrected copy has
    cross_validated_classes: list[str]
    problems: list[str]  # an error message for each skipped image

    def read_findings(self) -> Iterator[Finding]:
        """Yield the findings by descending score. Raises `KindofError` if their file is invalid."""
        return read_findings(self.output_directory)


def audit(
    data: PathLike,
    out: PathLike,
    *,
    model: ModelLike = "coco",
    split: str | None = None,
    format: str | None = None,
    threshold: float = 0.7,
    overwrite: bool = False,
) -> AuditResult:
    """Rank the likely errors in a data set's labels, and write a corrected copy. `data` is not modified.

    Args:
        data: A COCO, VOC, YOLO or Label Studio data set.
        out: The directory for `findings.jsonl`, the sheets and the copy. Model outputs in it are reused.
        model: A `Detector`, what `Detector.load` takes, or a function that loads one after validation.
        split: The split to audit; by default the only one, or else the train split.
        format: The format of the copy: `coco`, `yolo`, `voc` or `label-studio`; by default that of `data`.
        threshold: The minimum score of a finding that is applied to the copy.
        overwrite: Replace the audit in `out`, including its corrected copy and review decisions.

    Raises:
        KindofError: An argument or the data is invalid, no image is readable, or `out` is not empty.
    """
    if not 0 <= threshold <= 1:
        raise KindofError(f"--threshold must be from 0 to 1, not {threshold}")
    if format is not None and format not in WRITERS:
        raise KindofError(f"--format must be one of {', '.join(WRITERS)}, not {format!r}")
    if distributed.get_world_size() > 1:
        raise KindofError("audit runs in one process; start it without torchrun")
    output_directory = Path(out).expanduser()
    dataset = _read_dataset(data, split)
    with lock_output_directory(output_directory):
        _check_output_directory(output_directory, dataset, overwrite)
        detector = load_detector(model)
        if not detector.spec.recipe.has_backbone_embeddings or detector.tiles > 1:
            raise KindofError("audit needs a strict or transformer model with tiles=1; give another --model")
        errors = list(dataset.errors)
        with (
            open_database(get_store_path(output_directory, detector)) as database,
            threadpool_limits(1, "blas"),  # the matrices are small, and idle BLAS threads slow the model
        ):
            digests = QueryStore(database).add_images(dataset.samples, detector, errors)
            if not digests:
                raise KindofError(f"no image could be read; {errors[0]}")
            _warn_about_training_images(detector, digests)
            auditor = Auditor(dataset, detector, QueryStore(database), digests)
            with stage_output_directory(output_directory, AUDIT_FILE, _OUTPUT_NAMES) as staging_directory:
                info = _build_info(dataset, format)
                _write_findings(staging_directory, info, auditor, database)
                if info.format == dataset.format and not isinstance(data, InMemoryDataset):
                    save_snapshot(staging_directory, dataset, digests)
                else:
                    log.warning("The corrected copy has only boxes: no masks, keypoints, attributes or ids.")
                is_applied = partial(_is_applied, threshold, _find_rare_classes(dataset, auditor))
                write_corrected_dataset(
                    staging_directory, filter(is_applied, read_findings(staging_directory))
                )
        tally = Counter((finding.kind, is_applied(finding)) for finding in read_findings(output_directory))
    counts: dict[str, int] = {kind: tally[kind, False] + tally[kind, True] for kind in KINDS}
    applied_counts: dict[str, int] = {kind: tally[kind, True] for kind in KINDS}
    return AuditResult(output_directory, len(digests), counts, applied_counts, auditor.head_classes, errors)


def _find_rare_classes(dataset: Dataset, auditor: Auditor) -> set[str]:
    """Return the classes with too few boxes to train a head, whose correct labels therefore lack support."""
    counts = Counter(label for sample in dataset.samples for label in sample.labels)
    names = [name for name in auditor.head_classes if counts[name] < _MIN_APPLIED_CLASS_BOXES]
    if names:
        message = "Findings on %s are not applied to the copy: each has fewer than %d boxes to learn from."
        log.info(message, format_truncated_list(names), _MIN_APPLIED_CLASS_BOXES)
    return set(names)


def _is_applied(threshold: float, rare_classes: set[str], finding: Finding) -> bool:
    is_reliable = rare_classes.isdisjoint([finding.label, finding.original_label])
    return finding.kind != "unknown" and is_reliable and finding.score >= threshold


def _read_dataset(data: PathLike, split: str | None) -> Dataset:
    source = DataSource(data)
    if split is None and len(source.splits) > 1:
        split = source.get_training_split()
        others = format_truncated_list([name for name in source.splits if name != split])
        log.info("Auditing and copying only the '%s' split. Use --split for another: %s.", split, others)
    dataset = source.read_split(source.splits[0] if split is None else split)
    densest = max(dataset.samples, key=lambda sample: len(sample.labels))
    if len(densest.labels) > _MAX_IMAGE_OBJECTS:
        count = f"{len(densest.labels):,} objects"
        raise KindofError(f"{densest.path} has {count}, and audit takes {_MAX_IMAGE_OBJECTS:,}; tile it")
    if not densest.labels:
        raise KindofError(f"{dataset.path} has no labelled object; to pre-label it, use predict --format")
    return dataset


def _check_output_directory(directory: Path, dataset: Dataset, overwrite: bool) -> None:
    """Raise `KindofError` if writing to `directory` would change `dataset`, or replace other files."""
    resolved = directory.resolve()
    inputs = [dataset.path, *(sample.path for sample in dataset.samples)]
    image_directories = {sample.path.parent.resolve() for sample in dataset.samples}
    root = dataset.path.resolve()
    if root.is_file() and all(path.is_relative_to(root.parent) for path in image_directories):
        root = root.parent
    if path := next((path for path in (root, *image_directories) if resolved.is_relative_to(path)), None):
        raise KindofError(
            f"--out {directory} is inside {path}, and would change the data set; choose another"
        )
    if path := next((path for path in inputs if path.resolve().is_relative_to(resolved)), None):
        raise KindofError(f"--out {directory} contains the input {path}; choose another")
    is_audit = (directory / AUDIT_FILE).is_file() or (directory / STORE_DIRECTORY).is_dir()
    if not is_audit and (name := next((name for name in _OUTPUT_NAMES if (directory / name).exists()), None)):
        raise KindofError(f"{directory / name} was not written by audit; choose another --out")
    if list_files(directory) and not overwrite:
        raise KindofError(f"{directory} is not empty; choose another --out, or add --overwrite")


def _warn_about_training_images(detector: Detector, digests: Mapping[Sample, str]) -> None:
    rows = load_fingerprints(detector.model_directory / SEEN_FILE) or ()
    prefixes = {row.digest_prefix for row in rows if row.roles != ImageRole.VALIDATION}
    if count := sum(get_digest_prefix(digest) in prefixes for digest in digests.values()):
        message = "The training data of the model has %d of these %d images, so it may repeat their errors."
        log.warning(message, count, len(digests))


def _build_info(dataset: Dataset, format: str | None) -> AuditInfo:
    source_format = dataset.format.replace("_", "-")
    format = format or source_format
    class_ids = dataset.class_ids
    if format != source_format or class_ids.keys() != set(dataset.classes):
        class_ids = {name: id_ for id_, name in enumerate(dataset.classes, 0 if format == "yolo" else 1)}
    directories = {sample.path.absolute().parent for sample in dataset.samples}
    return AuditInfo(
        data=dataset.path.absolute(),
        split=dataset.split,
        format=cast(Format, format),
        image_directory=Path(os.path.commonpath(list(directories))),
        class_ids=class_ids,
    )


def _write_findings(directory: Path, info: AuditInfo, auditor: Auditor, database: sqlite3.Connection) -> None:
    """Write every output of an audit but the corrected copy."""
    samples = {
        sample.path.absolute().relative_to(info.image_directory).as_posix(): sample
        for sample in auditor.digests
    }
    write_records(directory / AUDIT_FILE, [info])
    write_records(directory / LABELS_FILE, (ImageLabels.from_sample(s, name) for name, s in samples.items()))
    queue = FindingQueue(database)
    auditor.add_findings(queue, samples)
    write_records(directory / FINDINGS_FILE, queue.iterate_ranked())

    tiles_by_sheet: defaultdict[str, list[tuple[Finding, Sample]]] = defaultdict(list)
    for finding in read_findings(directory):
        name = f"unknown-{finding.group:02}" if finding.group else finding.kind
        if (finding.group or 0) <= _MAX_GROUP_SHEETS and len(tiles_by_sheet[name]) < MAX_TILES:
            tiles_by_sheet[name].append((finding, samples[finding.image]))
    for name, tiles in tiles_by_sheet.items():
        write_sheet(directory / SHEETS_DIRECTORY / f"{name}.jpg", name, tiles)
