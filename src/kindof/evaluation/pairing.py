"""Pairing of the records of a predictions file with the images of a data set."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from kindof.data import Dataset, Sample, read_predictions
from kindof.data.layout import (
    DirectorySuffix,
    are_in_different_splits,
    collect_directory_suffixes,
    list_directory_suffixes,
    parse_directory_roles,
    parse_path,
)
from kindof.errors import KindofError, format_truncated_list
from kindof.results import Detection
from kindof.system.filesystem import PathLike
from kindof.system.progress import log

DetectionsBySample = dict[Sample, Sequence[Detection]]


def pair_predictions(file: PathLike, dataset: Dataset) -> DetectionsBySample:
    """Assign each record of `file` to the sample of `dataset` with the longest common path suffix.

    Raises:
        KindofError: If no record matches, or one is ambiguous, conflicting or of the wrong image size.
    """
    records = read_predictions(file)
    paths = [parse_path(record.image or "") for record in records]
    index = _SampleIndex(dataset.samples, collect_directory_suffixes(paths))
    matches = [index.find_samples(path) for path in paths]
    # A record for a.png stands for a.jpg only if a.jpg has no record.
    exact_matches = {
        samples[0] for path, samples in zip(paths, matches, strict=True) if _has_same_suffix(path, samples)
    }

    paired: DetectionsBySample = {}
    unpaired = []
    for record, path, samples in zip(records, paths, matches, strict=True):
        source = f"{file}: '{record.image}'"
        if len(samples) > 1:
            candidates = format_truncated_list([sample.path for sample in samples], 2)
            raise KindofError(f"{source} could be {candidates}; include its directory")
        if not samples or (samples[0] in exact_matches and not _has_same_suffix(path, samples)):
            unpaired.append(record.image)
            continue
        sample = samples[0]
        if record.width and sample.width and (record.width, record.height) != (sample.width, sample.height):
            raise KindofError(
                f"{source} is given as {record.width} x {record.height} but is {sample.width} x"
                f" {sample.height}; boxes must be in pixels of the original image, after EXIF rotation"
            )
        if paired.setdefault(sample, record.detections) != record.detections:
            raise KindofError(f"{source} has two different lines; give one line per image")

    split = f"the '{dataset.split}' split"
    if not paired:
        raise KindofError(f"no image of {file} is in {split} of {dataset.path}; check --split")
    if unpaired:
        log.warning("%d lines are outside %s: %s.", len(unpaired), split, format_truncated_list(unpaired, 3))
    if missing := [sample.path.name for sample in dataset.samples if sample not in paired]:
        names = format_truncated_list(missing, 3)
        log.warning("%d images have no line, and count as having no detections: %s.", len(missing), names)
    return {sample: paired.get(sample, ()) for sample in dataset.samples}


class _SampleIndex:
    """Looks up `samples` by path. `record_directories` are the directory suffixes of all records."""

    def __init__(self, samples: Sequence[Sample], record_directories: set[DirectorySuffix]) -> None:
        self._record_directories = record_directories
        self._sample_directories = collect_directory_suffixes(sample.path for sample in samples)
        self._samples: dict[tuple[DirectorySuffix, str], list[Sample]] = defaultdict(list)
        self._matches: dict[tuple[object, ...], list[Sample]] = {}
        for sample in samples:
            for suffix in list_directory_suffixes(sample.path):
                for name in _list_names(sample.path):
                    self._samples[suffix, name].append(sample)

    def find_samples(self, path: PurePath) -> list[Sample]:
        """Return the samples that the record for `path` may describe, without its namesakes."""
        suffixes = list_directory_suffixes(path)
        suffix = next(s for s in reversed(suffixes) if s in self._sample_directories)
        name = next((name for name in _list_names(path) if (suffix, name) in self._samples), None)
        if name is None:
            return []
        is_moved = suffix != suffixes[-1]  # the rest of the record's directory differs from the sample's
        key = (suffix, name, is_moved, parse_directory_roles(path))
        if key not in self._matches:  # namesakes share one scan
            self._matches[key] = [
                sample
                for sample in self._samples[suffix, name]
                if not are_in_different_splits(path, sample.path)
                and not (is_moved and self._has_own_directory(sample, len(suffix) + 1))
            ]
        samples = self._matches[key]
        if is_moved and len(samples) == 1 and _is_other_file(path, samples[0], len(suffix) + 1):
            return []
        return samples

    def _has_own_directory(self, sample: Sample, depth: int) -> bool:
        """Return whether some record names the last `depth` directories of `sample`."""
        return not self._record_directories.isdisjoint(
            list_directory_suffixes(sample.path)[depth : depth + 1]
        )


def _is_other_file(path: PurePath, sample: Sample, depth: int) -> bool:
    """Return whether the last `depth` directories of `path` lead to another image, near that of `sample`."""
    other = os.path.join(*sample.path.parts[: -depth - 1], *path.parts[-depth - 1 :])  # noqa: PTH118
    are_files = os.path.isfile(other) and os.path.isfile(sample.path)  # noqa: PTH113 (a name may be too long)
    return are_files and not filecmp.cmp(other, sample.path, shallow=False)


def _has_same_suffix(path: PurePath, samples: Sequence[Sample]) -> bool:
    return len(samples) == 1 and samples[0].path.suffix == path.suffix


def _list_names(path: PurePath) -> list[str]:
    """Return the name of `path` and its stem, which is VOC's image id, as NFC: macOS may store NFD."""
    return list(dict.fromkeys(unicodedata.normalize("NFC", name) for name in (path.name, path.stem)))
