"""Excluding a model's training images from an evaluation, and counting those that remain."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from kindof.config.model_spec import SEEN_FILE
from kindof.data import Dataset, Fingerprint, Sample, SeenImage, compute_fingerprint, load_fingerprints
from kindof.data.fingerprints import ImageRole, SeenCounts, count_seen_images, get_digest_prefix
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.system.filesystem import compute_file_digest
from kindof.system.progress import log


def select_held_out(dataset: Dataset, detectors: Sequence[Detector], is_only_split: bool) -> Dataset:
    """Return `dataset` without the training images of `detectors`, if training divided it.

    That is so if it has a held-out image, and either `is_only_split` or most of its images are training
    images, as when a `data.yaml` gives one directory as both `train` and `val`.
    """
    rows = [row for item in detectors for row in load_fingerprints(item.model_directory / SEEN_FILE) or ()]
    held_out_digests = {row.digest_prefix for row in rows if ImageRole.VALIDATION in row.roles}
    if not held_out_digests:
        return dataset
    digests = {sample: _read_digest_prefix(sample) for sample in dataset.samples}
    if held_out_digests.isdisjoint(digests.values()):
        return dataset
    rows = [row for row in rows if ImageRole.TRAINING in row.roles]

    def exclude_samples(excluded_rows: Iterable[SeenImage]) -> list[Sample]:
        excluded_digests = {row.digest_prefix for row in excluded_rows}
        return [sample for sample, digest in digests.items() if digest not in excluded_digests]

    # If an initial model was trained on every image, those that the last run held out are the best choice.
    samples = exclude_samples(rows) or exclude_samples(r for r in rows if ImageRole.VALIDATION not in r.roles)
    training_count = len(dataset.samples) - len(samples)
    if not (samples and training_count and (is_only_split or training_count > len(samples))):
        return dataset
    message = "Scoring the %d held-out images of the '%s' split, and not its %d training images."
    log.info(message, len(samples), dataset.split, training_count)
    return replace(dataset, samples=samples)


def report_seen_images(detectors: Sequence[Detector], samples: Iterable[Sample]) -> list[SeenCounts | None]:
    """Log and return how many `samples` each detector was trained or validated on; None if not recorded."""
    records = [load_fingerprints(detector.model_directory / SEEN_FILE) for detector in detectors]
    is_needed = any(rows is not None for rows in records)
    fingerprints = [compute_fingerprint(sample.path) for sample in samples if is_needed]
    return [None if rows is None else _log_seen_counts(fingerprints, rows) for rows in records]


def _log_seen_counts(fingerprints: Sequence[Fingerprint], rows: Sequence[SeenImage]) -> SeenCounts:
    counts = count_seen_images(fingerprints, rows)
    if counts.training:
        message = "%d of these %d images were among the model's training images: the scores are too high."
        log.warning(message, counts.training, len(fingerprints))
    if counts.unrecorded:
        message = "The model was trained or validated on %d of these %d images: the scores may be too high."
        log.warning(message, counts.unrecorded, len(fingerprints))
    if counts.validation:
        message = "%d of these %d images are the model's validation images, which only set its calibration."
        log.info(message, counts.validation, len(fingerprints))
    return counts


def _read_digest_prefix(sample: Sample) -> int | None:
    """Return the digest prefix of `sample`, or None if it is unreadable, which prediction then reports."""
    with suppress(OSError, KindofError):
        return get_digest_prefix(compute_file_digest(sample.path))
    return None
