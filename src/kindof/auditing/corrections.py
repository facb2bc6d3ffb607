"""Applies findings to the audited labels, and writes the result as a data set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kindof.auditing.findings import AuditInfo, Finding, ImageLabels, LabelledObject, read_labels
from kindof.auditing.source_labels import (
    CocoEditor,
    CorrectedImage,
    Editor,
    VocEditor,
    YoloEditor,
    load_editor,
)
from kindof.data.layout import parse_split_role
from kindof.data.writers import WRITER_BUILDERS
from kindof.data.writers.base import AnnotatedObject, DatasetContent
from kindof.errors import KindofError, translate_read_errors
from kindof.prediction.dataset_output import copy_upright_image
from kindof.prediction.output_plan import assign_output_paths
from kindof.results import Detections
from kindof.system.filesystem import PathLike, compute_file_digest, list_files, write_atomically
from kindof.system.progress import track_progress
from kindof.taxonomy import check_class_limits, index_names, normalize_name

CORRECTED_DIRECTORY = "corrected"
_DIGEST_FILE = ".kindof-digests"  # a line for each version of each label file that has been written
_FORMATS_WITH_CROWDS = "coco", "voc"  # VOC has `difficult`; in the others a crowd would become one object


def write_corrected_dataset(
    directory: PathLike, findings: Iterable[Finding], *, overwrite: bool = False
) -> Path:
    """Apply `findings` to the labels as audited, and return the directory of the corrected data set.

    Args:
        directory: The `out` of `audit`. Its subdirectory `corrected` is written, or updated.
        findings: Those to apply, with any `box` or `label`. A new `label` becomes a new class. Of two that
            set the same field of an annotation, the first applies.
        overwrite: Replace the label files even if they have been edited.

    Raises:
        KindofError: A finding does not fit the labels, an image is unreadable, or a label file was edited.
    """
    directory = Path(directory).expanduser()
    info = AuditInfo.load(directory)
    root = directory / CORRECTED_DIRECTORY
    if not overwrite:
        _check_labels_unedited(root)
    findings_by_image, class_ids = _index_findings(findings, info.class_ids)
    images = []
    for labels in read_labels(directory):  # validates every finding before a file is replaced
        apply_findings(labels, findings_by_image.get(labels.image, ()))
        images.append(labels.image)
    if absent_images := findings_by_image.keys() - set(images):
        raise KindofError(f"a finding has image={min(absent_images)!r}, which is not in {directory}")

    role = parse_split_role(info.split)
    writer = WRITER_BUILDERS[info.format](role if role in ("val", "test") else "train")
    editor = load_editor(directory, info, class_ids)
    sources = [info.image_directory / image for image in images]
    file_names = _assign_file_names(directory, sources, editor)
    yolo_ids = {name: id_ for name, id_ in class_ids.items() if isinstance(id_, int)}

    def read_images() -> Iterator[CorrectedImage]:
        for index, labels in enumerate(read_labels(directory)):
            objects = apply_findings(labels, findings_by_image.get(labels.image, ()))
            yield CorrectedImage(index, file_names[index], labels, objects)

    def convert_image(image: CorrectedImage) -> Detections:
        objects = tuple(
            AnnotatedObject(
                box=item.box,
                label=item.label,
                score=1,
                known=True,
                crowd=item.crowd,
                difficult=item.difficult,
                area=item.area,
            )
            for item in image.objects
            if not item.crowd or info.format in _FORMATS_WITH_CROWDS
        )
        size = image.labels.width, image.labels.height
        return Detections(image.file_name, *size, objects, class_ids=class_ids, yolo_ids=yolo_ids)

    for source, name in track_progress(zip(sources, file_names, strict=True), "Copying images", len(sources)):
        if not (path := root / writer.image_directory / name).is_file():
            (_copy_file if editor else copy_upright_image)(source, path)
    if writer.label_pattern:
        for image in read_images():
            text = editor.format_labels(image) if isinstance(editor, VocEditor | YoloEditor) else None
            text = writer.format_labels(convert_image(image)) if text is None else text
            _write_label_file(root, root / writer.label_pattern.format(Path(image.file_name).stem), [text])
    for name, format_file in writer.index_files.items():
        chunks = format_file(DatasetContent(class_ids, lambda: map(convert_image, read_images())))
        if isinstance(editor, CocoEditor):
            chunks = editor.format_instances(read_images)
        elif isinstance(editor, YoloEditor):
            chunks = [*chunks, editor.format_pose_config()]
        _write_label_file(root, root / name, chunks)
    return root


def _assign_file_names(directory: Path, sources: Sequence[Path], editor: Editor | None) -> list[str]:
    """Return the path of each copy in the image directory. A COCO file's relative paths are kept."""
    if isinstance(editor, CocoEditor):
        names = [editor.get_file_name(labels) for labels in read_labels(directory)]
        pairs = zip(sources, names, strict=True)
        if all(
            source.as_posix().endswith(f"/{name}") and ".." not in name.split("/") for source, name in pairs
        ):
            return names
    paths = assign_output_paths(sources, Path(), is_dataset=True)
    return [paths[source].stem + (source if editor else paths[source]).suffix for source in sources]


def _copy_file(source: Path, path: Path) -> None:
    with translate_read_errors(source):
        content = source.read_bytes()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def apply_findings(labels: ImageLabels, findings: Sequence[Finding]) -> list[LabelledObject]:
    """Return the objects of `labels` after `findings`. Raises `KindofError` if one does not fit them."""
    objects = dict(enumerate(labels.objects))
    added_objects = []
    for finding in reversed(findings):
        left, top, right, bottom = np.clip(finding.box, 0, [labels.width, labels.height] * 2).tolist()
        box = left, top, right, bottom
        if not (left < right and top < bottom):
            raise KindofError(f"finding {finding.id} has box={finding.box}, with no area in {labels.image}")
        index = finding.annotation
        if finding.kind in ("missing", "unknown"):
            added_objects.append(LabelledObject(box, finding.label))
        elif index is None or not 0 <= index < len(labels.objects):
            raise KindofError(f"finding {finding.id} has annotation={index}, which {labels.image} lacks")
        elif finding.kind in ("duplicate", "spurious"):
            objects.pop(index, None)
        elif index in objects:
            # Only changed fields are set, so a `wrong_class` and a `bad_box` of one annotation both apply.
            if box != labels.objects[index].box:
                objects[index] = replace(objects[index], box=box, area=0)
            if finding.label != labels.objects[index].label:
                objects[index] = replace(objects[index], label=finding.label)
    return [*objects.values(), *reversed(added_objects)]


def _index_findings(
    findings: Iterable[Finding], class_ids: Mapping[str, int | str]
) -> tuple[dict[str, list[Finding]], dict[str, int | str]]:
    """Return `findings` by image with their labels spelled as classes, and `class_ids` with new classes."""
    class_ids = dict(class_ids)
    spellings = index_names(class_ids)
    findings_by_image = defaultdict(list)
    for finding in findings:
        key = normalize_name(finding.label)
        if not key:
            raise KindofError(f"finding {finding.id} has an empty label; give a class name")
        if key not in spellings:
            spellings |= index_names([finding.label])
            numeric_ids = [int(id_) for id_ in class_ids.values() if str(id_).isdecimal()]
            class_ids[spellings[key]] = max(numeric_ids, default=0) + 1
        findings_by_image[finding.image].append(replace(finding, label=spellings[key]))
    check_class_limits(class_ids, "the corrected data set")
    return findings_by_image, class_ids


def _check_labels_unedited(root: Path) -> None:
    digest_path = root / _DIGEST_FILE
    digests = set(digest_path.read_text(encoding="ascii").split()) if digest_path.is_file() else set()
    for path in list_files(root):
        if path.suffix in (".json", ".xml", ".txt", ".yaml") and compute_file_digest(path) not in digests:
            raise KindofError(f"{path} has been edited, and would be replaced; move {root} elsewhere first")


def _write_label_file(root: Path, path: Path, chunks: Iterable[str]) -> None:
    with write_atomically(path) as temporary_path:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.writelines(chunks)
        with (root / _DIGEST_FILE).open("a", encoding="ascii") as digest_file:
            digest_file.write(compute_file_digest(temporary_path) + "\n")
