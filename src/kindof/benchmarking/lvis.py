"""TARO's experiment on LVIS: two thirds of the classes are known, with one model per taxonomy depth."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kindof.benchmarking import tasks
from kindof.benchmarking.tasks import Task, filter_classes, find_empty_classes, get_dataset_name
from kindof.data import Dataset, DataSource, are_in_different_splits
from kindof.errors import KindofError
from kindof.taxonomy import build_taxonomy, load_shipped_taxonomy, match_classes

DEFAULT_DEPTHS = 3, 5


def read_lvis(data: Path, depths: Sequence[int]) -> tuple[list[Task], Dataset, list[str]]:
    """Return one task for each of `depths`, the test set, and notes on how `data` was split."""
    source = DataSource(tasks.find_data_directory(data, "lvis"))
    if len(source.splits) == 1:
        dataset, test_set, data_notes = _split_dataset(
            source.read_split(source.splits[0], require_images=False)
        )
    else:
        dataset = source.read_split(source.get_training_split())
        test_set = source.read_split(source.get_test_split())
        data_notes = []

    selected = select_known_classes(dataset.classes)
    data_notes.append(f"{len(selected)} of the {len(dataset.classes)} classes are known, by a fixed split.")
    empty = set(find_empty_classes(selected, dataset))
    known = [name for name in selected if name not in empty]
    if not known:
        raise KindofError(f"{get_dataset_name(dataset)} has no box of a known class; give more of LVIS")
    if empty:
        data_notes.append(
            f"{len(empty)} of them have no training box, and count as neither known nor unknown."
        )
        test_classes = [name for name in test_set.classes if name not in empty]
        test_set = filter_classes(test_set, test_classes, keep_empty_images=True)

    training = filter_classes(dataset, known, keep_empty_images=False)
    coco_matches = match_classes(dataset.classes, dataset.senses, load_shipped_taxonomy().leaves, {})
    subsets = {"map_coco": [name for name in known if name in coco_matches]}
    trees = {depth: build_taxonomy(dataset.classes, depth=depth, senses=dataset.senses) for depth in depths}
    return (
        [Task(1, known, [], training, trees[depth], subsets, depth) for depth in trees],
        test_set,
        data_notes,
    )


def select_known_classes(classes: Sequence[str]) -> list[str]:
    """Select two thirds of `classes` by a hash of the name, independent of library versions and order."""
    shuffled = sorted(classes, key=lambda name: hashlib.sha256(f"0:{name}".encode()).digest())
    selected = set(shuffled[: round(2 * len(classes) / 3)])
    return [name for name in classes if name in selected]


def _split_dataset(dataset: Dataset) -> tuple[Dataset, Dataset, list[str]]:
    """Split `dataset` into (training set, test set, notes). Only COCO's train images are for training."""
    name = get_dataset_name(dataset)
    samples = sorted((s for s in dataset.samples if s.path.is_file()), key=lambda sample: sample.path.name)
    if not samples:
        raise KindofError(f"no image of {name} was found; put COCO's in a sibling directory named 'coco'")
    held_out = [s for s in samples if are_in_different_splits(s.path, Path("train", s.path.name))]
    test_samples = dict.fromkeys(held_out or samples[::4])
    training_samples = [sample for sample in samples if sample not in test_samples]
    if not training_samples:
        raise KindofError(f"no image of {name} is in COCO's train split; add LVIS's train file")
    rule = "those outside COCO's train split" if held_out else "every fourth"
    data_note = (
        f"Not LVIS's own split: there is only {name}, and {len(samples)} of its {len(dataset.samples)} images"
        f" were found. {len(test_samples)} are the test set ({rule}),"
        f" and {len(training_samples)} are for training."
    )
    training_set = replace(dataset, samples=training_samples, split=f"{dataset.split}, train part")
    test_set = replace(dataset, samples=list(test_samples), split=f"{dataset.split}, test part")
    return training_set, test_set, [data_note]
