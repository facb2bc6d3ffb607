"""Embeddings of a data set's labelled objects, from which the taxonomy builder selects senses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kindof.data import Dataset, DataSource
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.portable.box_ops import Floats, box_area, box_iou
from kindof.semantics import embed_regions, siglip
from kindof.system.filesystem import PathLike
from kindof.system.progress import log, track_progress
from kindof.system.threads import limit_threads
from kindof.taxonomy import index_names, normalize_name

_MAX_CLASSES = 40
_BOXES_PER_CLASS = 4
_MIN_QUERY_IOU = 0.5
_MODEL = "coco"


def read_training_labels(path: PathLike) -> Dataset:
    """Read the only split or the training split of the data set at `path`, whose images may be missing."""
    source = DataSource(path)
    split = source.splits[0] if len(source.splits) == 1 else source.get_training_split()
    return source.read_split(split, require_images=False)


def embed_classes(
    data: PathLike | Dataset, names: Sequence[str], *, threads: int | None = None
) -> dict[str, Floats]:
    """Return SigLIP 2 embeddings [n, E] of a few large boxes of each class. Nothing is downloaded for it.

    SigLIP 2 itself runs if it is installed and downloaded, and else the shipped model's semantic output.

    Args:
        data: A data set, whose training split is read. Missing or unreadable images are skipped.
        names: Its classes, of which the first 40 are embedded. One that has no box is omitted.
        threads: The maximum number of CPU threads; by default all cores.

    Raises:
        KindofError: `data` is not a valid data set.
    """
    dataset = data if isinstance(data, Dataset) else read_training_labels(data)
    labels, regions = _select_regions(dataset, names[:_MAX_CLASSES])
    if not regions:
        return {}
    if siglip.is_siglip_available():
        with limit_threads(threads):
            pairs = list(embed_regions(regions, "the taxonomy"))
    else:
        pairs = list(_embed_with_model(regions, threads))
    embeddings = defaultdict(list)
    for index, embedding in pairs:
        embeddings[labels[index]].append(embedding)
    return {name: np.array(rows) for name, rows in embeddings.items()}


def _select_regions(
    dataset: Dataset, names: Sequence[str]
) -> tuple[list[str], list[tuple[Path, list[float]]]]:
    """Return the labels and the regions of the largest boxes of `names`, at most one per class and image."""
    candidates: dict[str, list[tuple[float, Path, list[float]]]] = {name: [] for name in names}
    spellings = index_names(names)
    for sample in dataset.samples:
        areas = box_area(sample.boxes)
        largest = {sample.labels[index]: index for index in areas.argsort() if not sample.crowd[index]}
        for label, index in largest.items():
            if name := spellings.get(normalize_name(label)):
                candidates[name].append((areas[index], sample.path, sample.boxes[index].tolist()))
    labels = []
    regions = []
    for name, boxes in candidates.items():
        for _, path, box in sorted(boxes, reverse=True)[:_BOXES_PER_CLASS]:
            if path.is_file():
                labels.append(name)
                regions.append((path, box))
    return labels, regions


def _embed_with_model(
    regions: Sequence[tuple[Path, Sequence[float]]], threads: int | None
) -> Iterator[tuple[int, Floats]]:
    """Yield the index of each region, and the semantic embedding of the query that overlaps it most."""
    detector = Detector.load(_MODEL, threads=threads)
    for index, (path, box) in enumerate(track_progress(regions, "Embedding boxes", len(regions))):
        try:
            image = detector.run_model(path)
        except KindofError as error:
            log.warning("Skipped %s", error)
            continue
        iou = box_iou(np.array([box]) / ([image.width, image.height] * 2), image.outputs.boxes)[0]
        if iou.max() >= _MIN_QUERY_IOU:
            yield index, image.outputs.semantics[iou.argmax()]
