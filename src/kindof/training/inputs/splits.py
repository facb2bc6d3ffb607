"""Merge data sets into one class list, training examples and validation examples."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image

from kindof.config import DataSummary
from kindof.config.inputs import InputsConfig
from kindof.data import Dataset, DataSource, Fingerprint, Sample, compute_fingerprint, find_images
from kindof.data.balancing import select_balanced_indices
from kindof.data.fingerprints import group_near_duplicates, is_near_duplicate
from kindof.errors import KindofError, format_truncated_list
from kindof.inference.batch import map_images
from kindof.portable.image_io import read_image, read_image_size
from kindof.system.filesystem import PathLike, check_file_unchanged
from kindof.system.progress import log
from kindof.taxonomy import find_names, index_names, normalize_name

MAX_TRAINING_CLASSES = 10_000
_UNNAMED_GROUP = re.compile(r"group\d+")  # the normalized form of the names that `discover` writes


@dataclass(frozen=True, eq=False)
class Example:
    sample: Sample
    fingerprint: Fingerprint
    labelled_keys: frozenset[str]  # normalized names of the classes that its data set labels

    @property
    def digest(self) -> str:
        return self.fingerprint.digest

    def load_image(self) -> Image.Image:
        """Decode the image. Raises `KindofError` if the file changed after it was fingerprinted."""
        image = read_image(self.sample.path)
        check_file_unchanged(self.sample.path, self.digest)
        return image


@dataclass(frozen=True)
class TrainingData:
    classes: list[str]
    class_ids: list[int | str]
    supercategories: dict[str, str]
    training: list[list[Example]]  # one list per data set, and one for any unlabelled images
    validation: list[Example]
    summaries: list[DataSummary]
    errors: list[str]  # one message per skipped image
    yolo_ids: list[dict[str, int]] = field(default_factory=list)  # the declared ids of each YOLO data set

    @property
    def training_examples(self) -> list[Example]:
        return [example for examples in self.training for example in examples]

    @property
    def all_examples(self) -> list[Example]:
        return self.training_examples + self.validation


def read_training_data(
    paths: Sequence[PathLike],
    split: str | None = None,
    classes: str | Sequence[str] | None = None,
    config: InputsConfig = InputsConfig(),  # noqa: B008 (immutable)
    *,
    unlabelled: Sequence[PathLike] = (),
    incremental: bool = False,
    allowed_classes: Sequence[str] | None = None,
) -> TrainingData:
    """Read `split` (by default the training split) of each data set in `paths`.

    `classes` defaults to every class with a box; `allowed_classes` replaces it by those of them with a box.
    `unlabelled` images are for mining only. `incremental` skips unnamed groups and most images without a box.
    """
    sources = [DataSource(path) for path in paths]
    if not sources:
        raise KindofError("data is empty; give at least one data set")
    datasets = [source.read_split(split or source.get_training_split()) for source in sources]
    box_counts = count_boxes(sample for dataset in datasets for sample in dataset.samples)
    if allowed_classes is not None:
        classes = [name for name in allowed_classes if box_counts[normalize_name(name)]] or None
    names = _select_classes(datasets, box_counts, classes, incremental)
    supercategories = dict(item for dataset in reversed(datasets) for item in dataset.supercategories.items())
    data = TrainingData(names, _select_class_ids(names, datasets), supercategories, [], [], [], [])
    for source, dataset in zip(sources, datasets, strict=True):
        if dataset.format == "yolo":
            data.yolo_ids.append({name: int(class_id) for name, class_id in dataset.class_ids.items()})
        _add_dataset(data, source, dataset, config, incremental)
    # One data set may train on an image that another holds out.
    data = replace(data, validation=exclude_examples(data.validation, data.training_examples))
    if unlabelled:
        _add_unlabelled_images(data, find_images(unlabelled), config.near_duplicate_distance)
    return data


def merge_yolo_ids(declared_ids: Sequence[Mapping[str, int]], classes: Sequence[str]) -> dict[str, int]:
    """Return an id for each name in `declared_ids` and `classes`, or nothing if `declared_ids` is empty.

    A name keeps its first declared id unless that is in use. The remaining `classes` follow the highest id.
    """
    if not declared_ids:
        return {}
    spellings = {normalize_name(name): name for name in classes}
    ids: dict[str, int] = {}
    used_ids = set()
    for name, class_id in (item for mapping in declared_ids for item in mapping.items()):
        name = spellings.get(normalize_name(name), name)
        if name not in ids and class_id not in used_ids:
            ids[name] = class_id
            used_ids.add(class_id)
    remaining = [name for name in classes if name not in ids]
    ids |= {name: class_id for class_id, name in enumerate(remaining, max(used_ids, default=-1) + 1)}
    return dict(sorted(ids.items(), key=lambda item: item[1]))


def exclude_examples(examples: Sequence[Example], excluded: Sequence[Example]) -> list[Example]:
    excluded_digests = {example.digest for example in excluded}
    return [example for example in examples if example.digest not in excluded_digests]


def select_balanced_examples(examples: Sequence[Example], count: int) -> list[Example]:
    """Return `count` of the labelled `examples`, with as many images of each class as possible."""
    labelled = [example for example in examples if example.labelled_keys]
    Random(0).shuffle(labelled)
    keys = [item.labelled_keys.intersection(map(normalize_name, item.sample.labels)) for item in labelled]
    return [labelled[index] for index in select_balanced_indices(keys, count)]


def count_boxes(samples: Iterable[Sample]) -> Counter[str]:
    """Count the non-crowd boxes of `samples` by normalized class name."""
    labels = (sample.labels[index] for sample in samples for index in np.flatnonzero(~sample.crowd))
    return Counter(map(normalize_name, labels))


def split_validation(examples: list[Example], config: InputsConfig) -> tuple[list[Example], list[Example]]:
    """Split `examples` into (training, validation), keeping near-duplicates in the same part."""
    if len(examples) < config.min_images_to_split:
        return examples, []
    hashes = [example.fingerprint.perceptual_hash for example in examples]
    file_names = [example.sample.path.name for example in examples]
    group_ids = group_near_duplicates(hashes, file_names, config.near_duplicate_distance)
    groups: dict[int, list[Example]] = {}
    for group_id, example in zip(group_ids, examples, strict=True):
        groups.setdefault(group_id, []).append(example)

    target_count = min(round(config.validation_fraction * len(examples)), config.max_validation_images)
    box_counts = count_boxes(example.sample for example in examples)
    box_quota = Counter({key: count // config.validation_box_divisor for key, count in box_counts.items()})
    validation: list[Example] = []
    for group in sorted(groups.values(), key=lambda group: group[0].digest):  # a deterministic shuffle
        group_counts = count_boxes(example.sample for example in group)
        # Only the trained classes are checked, so that no other label affects the split.
        keys = group[0].labelled_keys.intersection(group_counts)
        has_capacity = len(validation) < target_count and len(validation) + len(group) <= 2 * target_count
        if has_capacity and all(group_counts[key] <= box_quota[key] for key in keys):
            validation += group
            box_quota.subtract(group_counts)
    validation_set = set(validation)
    return [example for example in examples if example not in validation_set], validation


def _add_dataset(
    data: TrainingData, source: DataSource, dataset: Dataset, config: InputsConfig, incremental: bool
) -> None:
    counts_by_key = count_boxes(dataset.samples)
    counts = {name: counts_by_key[key] for key, name in index_names(data.classes).items()}
    counts = {name: count for name, count in counts.items() if count}
    if not counts:
        names = format_truncated_list(data.classes)
        raise KindofError(f"{source.path} has no box of {names}; omit that data set")
    keys = frozenset(map(normalize_name, counts))
    subset = _limit_empty_images(dataset, keys, config.empty_image_ratio) if incremental else dataset
    training = read_examples(subset, keys, data.errors)
    validation = exclude_examples(_read_validation_split(source, dataset.split, keys, data.errors), training)
    validation = sorted(validation, key=lambda example: example.digest)[: config.max_validation_images]
    origin = f"the '{source.get_validation_split()}' split" if validation else "a subset of it"
    if not validation:
        training, validation = split_validation(training, config)
    message = "%s: training on %d images of the '%s' split, validating on %d from %s."
    log.info(message, source.path, len(training), dataset.split, len(validation), origin)
    data.training.append(training)
    data.validation.extend(validation)
    name = source.path.resolve().name
    size = len(dataset.samples)
    summary = DataSummary(name=name, format=dataset.format, split=dataset.split, images=size, boxes=counts)
    data.summaries.append(summary)


def _add_unlabelled_images(data: TrainingData, paths: Sequence[Path], max_distance: int) -> None:
    """Add `paths` to `data`, except duplicates of training images and near-duplicates of validation ones."""
    digests = {example.digest for example in data.training_examples}
    hashes = np.array([example.fingerprint.perceptual_hash for example in data.validation], dtype=np.uint64)
    no_flags = np.zeros(0, dtype=bool)
    examples = []
    for path, fingerprint in _compute_fingerprints(paths, "Reading unlabelled images", data.errors).items():
        is_validation_image = is_near_duplicate(fingerprint.perceptual_hash, hashes, max_distance).any()
        if fingerprint.digest not in digests and not is_validation_image:
            digests.add(fingerprint.digest)
            sample = Sample(path, *read_image_size(path), np.zeros((0, 4)), (), no_flags, no_flags)
            examples.append(Example(sample, fingerprint, frozenset()))
    log.info("Mining in %d of the %d unlabelled images; duplicates are skipped.", len(examples), len(paths))
    if examples:
        data.training.append(examples)
        summary = DataSummary(name="unlabelled", format="images", split="all", images=len(examples), boxes={})
        data.summaries.append(summary)


def _select_classes(
    datasets: list[Dataset], counts: Counter[str], requested: str | Sequence[str] | None, incremental: bool
) -> list[str]:
    names = list(index_names(name for dataset in datasets for name in dataset.classes).values())
    unnamed = [name for name in names if _UNNAMED_GROUP.fullmatch(normalize_name(name))]
    if requested is not None:
        names = find_names(requested, names, "the data")
    elif incremental and unnamed:
        if len(unnamed) == len(names):
            raise KindofError(f"no group has been named; rename a category such as '{unnamed[0]}' first")
        log.info("Skipping the groups that have not been named: %s.", format_truncated_list(unnamed))
        names = [name for name in names if name not in unnamed]
    empty = [name for name in names if not counts[normalize_name(name)]]
    if len(empty) == len(names) or (empty and requested is not None):
        raise KindofError(f"the training split has no box of {format_truncated_list(empty) or 'any class'}")
    if empty:
        log.info("Skipping classes with no box: %s.", format_truncated_list(empty))
    if len(names) - len(empty) > MAX_TRAINING_CLASSES:
        raise KindofError(
            f"the data has more than {MAX_TRAINING_CLASSES} classes; select a subset with --classes"
        )
    return [name for name in names if counts[normalize_name(name)]]


def _select_class_ids(names: Sequence[str], datasets: Sequence[Dataset]) -> list[int | str]:
    """Return the ids of the first data set that has an id for all `names`, or else their indices."""
    for dataset in datasets:
        ids = {normalize_name(name): class_id for name, class_id in dataset.class_ids.items()}
        if all(normalize_name(name) in ids for name in names):
            return [ids[normalize_name(name)] for name in names]
    return list(range(len(names)))


def _limit_empty_images(dataset: Dataset, keys: frozenset[str], max_ratio: int) -> Dataset:
    empty = [sample for sample in dataset.samples if keys.isdisjoint(map(normalize_name, sample.labels))]
    excess_count = len(empty) - max_ratio * (len(dataset.samples) - len(empty))
    dropped = set(Random(0).sample(empty, max(0, excess_count)))
    return replace(dataset, samples=[sample for sample in dataset.samples if sample not in dropped])


def _compute_fingerprints(paths: Sequence[Path], title: str, errors: list[str]) -> dict[Path, Fingerprint]:
    return dict(map_images(lambda path: (path, compute_fingerprint(path)), paths, title, errors))


def read_examples(dataset: Dataset, keys: frozenset[str], errors: list[str]) -> list[Example]:
    """Return the readable images of `dataset`, which label `keys`. The others are added to `errors`."""
    errors[:] = dict.fromkeys(errors + dataset.errors)  # every split reports an unreadable directory
    paths = [sample.path for sample in dataset.samples]
    fingerprints = _compute_fingerprints(paths, "Reading images", errors)
    if not fingerprints:
        raise KindofError(f"{dataset.path}: no image of the '{dataset.split}' split can be read")
    readable = [sample for sample in dataset.samples if sample.path in fingerprints]
    return [Example(sample, fingerprints[sample.path], keys) for sample in readable]


def _read_validation_split(
    source: DataSource, training_split: str, keys: frozenset[str], errors: list[str]
) -> list[Example]:
    split = source.get_validation_split()
    if split is None or split == training_split:
        return []
    try:
        return read_examples(source.read_split(split), keys, errors)
    except KindofError as error:  # exporters often declare a split that they did not write
        log.warning("Not validating on the '%s' split: %s", split, error)
        return []
