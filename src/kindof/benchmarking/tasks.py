"""A benchmark's tasks: the classes that each adds, its training images, and the test images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kindof.data import Dataset, DataSource, Sample
from kindof.data.balancing import select_balanced_indices
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.evaluation import Protocol
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import list_files
from kindof.system.parsing import read_lines, read_yaml
from kindof.taxonomy import Taxonomy, index_names, load_shipped_taxonomy, normalize_name
from kindof.training.inputs.splits import count_boxes

TASK_CLASSES: dict[str, list[list[str]]] = read_yaml(Path(__file__).with_name("tasks.yaml"))
_LIST_NAMES = {
    "m-owodb": ("owod_t{}_train.txt", "owod_all_task_test.txt"),
    "s-owodb": ("owdetr_t{}_train.txt", "owdetr_test.txt"),
}


@dataclass(frozen=True)
class Task:
    number: int
    classes: list[str]
    previous_classes: list[str]
    training: Dataset  # has labels of `classes` only
    taxonomy: Taxonomy
    class_subsets: dict[str, list[str]]  # the classes of each additional mAP metric
    depth: int | None = None  # of the taxonomy, on LVIS, which has one first task per depth
    source_datasets: Sequence[Dataset] = ()  # of this and earlier tasks, with all labels; for replay only

    @property
    def name(self) -> str:
        return f"depth {self.depth}" if self.depth else f"task {self.number}"

    def build_replay_sets(self) -> list[Dataset]:
        """Return the images of all tasks so far, with the labels of all classes so far, as PROB does."""
        datasets = []
        used_paths: set[Path] = set()
        for source in self.source_datasets:
            dataset = filter_classes(source, self.previous_classes + self.classes, keep_empty_images=False)
            if samples := [sample for sample in dataset.samples if sample.path not in used_paths]:
                datasets.append(replace(dataset, samples=samples))
                used_paths.update(sample.path for sample in samples)
        return datasets

    def limit_images(self, count: int, min_side_length: int) -> "Task":
        """Return this task with at most `count` training images, balanced over its own classes.

        Within a class, the order is by a hash of the file's stem, but images whose longer side is below
        `min_side_length` come last.
        """

        def get_order(sample: Sample) -> tuple[bool, str]:
            return max(sample.width, sample.height) < min_side_length, compute_cache_key(sample.path.stem)

        ordered = sorted(self.training.samples, key=get_order)
        indices = select_balanced_indices([count_boxes([sample]).keys() for sample in ordered], count)
        selected = {ordered[index] for index in indices}
        samples = [sample for sample in self.training.samples if sample in selected]
        return replace(self, training=replace(self.training, samples=samples))

    def check_boxes(self) -> None:
        """Raise `KindofError` if a class has no box: it would be skipped, and then scored as unknown."""
        if names := format_truncated_list(find_empty_classes(self.classes, self.training)):
            dataset_name = get_dataset_name(self.training)
            raise KindofError(f"{dataset_name} has no box of {names}, which task {self.number} learns")


def read_tasks(name: str, data: Path, lists: Path | None, protocol: Protocol) -> tuple[list[Task], Dataset]:
    """Return the tasks and the test set of `name`, from the data sets in `data` and the image `lists`."""
    task_classes = TASK_CLASSES[name]
    coco = DataSource(find_data_directory(data, "coco"))
    voc = DataSource(find_data_directory(data, "voc")) if name == "m-owodb" else None
    if lists is None:
        test_set = coco.read_split(coco.get_test_split())
        sources = [coco.read_split(coco.get_training_split())] * len(task_classes)
        if voc:
            sources[0] = voc.read_split(voc.get_training_split())
    else:
        pattern, test_name = _LIST_NAMES[name]
        paths = [_find_image_list(lists, pattern.format(index + 1)) for index in range(len(task_classes))]
        test_path = _find_image_list(lists, test_name)
        splits = [source.read_split(split) for source in filter(None, (coco, voc)) for split in source.splits]
        sources = [_read_image_list(path, splits, "standard") for path in paths]
        test_set = _read_image_list(test_path, splits, protocol)

    tasks = []
    previous: list[str] = []
    for number, (classes, source) in enumerate(zip(task_classes, sources, strict=True), 1):
        training = filter_classes(source, classes, keep_empty_images=lists is not None)
        subsets = {"map_previous": previous, "map_current": classes, "map_task_1": task_classes[0]}
        taxonomy = load_shipped_taxonomy()
        tasks.append(Task(number, classes, previous, training, taxonomy, subsets, None, sources[:number]))
        previous = previous + classes
    return tasks, test_set


def limit_training_images(tasks: Sequence[Task], count: int, min_side_length: int) -> list[Task]:
    """Return `tasks` after `Task.limit_images`, with only the selected images available for replay."""
    limited = [task.limit_images(count, min_side_length) for task in tasks]
    sources = []
    for task, source in zip(limited, tasks[-1].source_datasets, strict=False):  # LVIS has none
        paths = {sample.path for sample in task.training.samples}
        sources.append(replace(source, samples=[sample for sample in source.samples if sample.path in paths]))
    return [replace(task, source_datasets=sources[: task.number]) for task in limited]


def get_dataset_name(dataset: Dataset) -> str:
    """Return a name for `dataset`, such as `coco/test` or the file name of an official list."""
    return dataset.path.name if dataset.path.is_file() else f"{dataset.path.name}/{dataset.split}"


def compute_dataset_key(dataset: Dataset) -> str:
    """Hash `dataset`'s labels and its images' names and byte sizes. The key is independent of its path."""
    samples = dataset.samples
    labels: list[object] = [
        (s.labels, s.boxes.tobytes(), s.crowd.tobytes(), s.difficult.tobytes()) for s in samples
    ]
    labels += [sorted(s.exhaustive_classes) for s in samples if s.exhaustive_classes is not None]
    return compute_cache_key(labels, [(s.path.name, s.path.stat().st_size, s.repeat_count) for s in samples])


def find_empty_classes(classes: Sequence[str], dataset: Dataset) -> list[str]:
    box_counts = count_boxes(dataset.samples)
    return [name for name in classes if not box_counts[normalize_name(name)]]


def filter_classes(dataset: Dataset, classes: Sequence[str], keep_empty_images: bool) -> Dataset:
    """Return `dataset` without the labels and metadata of the classes outside `classes`."""
    keys = frozenset(index_names(classes))
    samples = []
    for sample in dataset.samples:
        rows = [index for index, label in enumerate(sample.labels) if normalize_name(label) in keys]
        if rows or keep_empty_images:
            columns = {name: getattr(sample, name)[rows] for name in ("boxes", "crowd", "difficult")}
            columns["areas"] = None if sample.areas is None else sample.areas[rows]
            columns["record_indices"] = None  # they would reveal the count of the removed objects
            labels = tuple(sample.labels[index] for index in rows)
            exhaustive_classes = sample.exhaustive_classes and sample.exhaustive_classes & keys
            samples.append(replace(sample, labels=labels, exhaustive_classes=exhaustive_classes, **columns))
    names = [name for name in dataset.classes if normalize_name(name) in keys]
    class_ids = {name: value for name, value in dataset.class_ids.items() if normalize_name(name) in keys}
    senses = {name: value for name, value in dataset.senses.items() if normalize_name(name) in keys}
    dataset = replace(dataset, supercategories={}, class_ids=class_ids, senses=senses)
    return replace(dataset, samples=samples, classes=names)


def find_data_directory(data: Path, prefix: str) -> Path:
    """Return the subdirectory of `data` named `prefix`, or else the only one whose name starts with it."""
    with translate_read_errors(data):
        matches = [path for path in data.iterdir() if path.is_dir() and path.name.lower().startswith(prefix)]
    if data / prefix in matches:
        return data / prefix
    if len(matches) != 1:
        raise KindofError(f"{data} needs one directory whose name starts with '{prefix}', not {len(matches)}")
    return matches[0]


def _find_image_list(lists: Path, name: str) -> Path:
    matches = [path for path in list_files(lists) if path.name == name]
    if len(matches) != 1:
        raise KindofError(f"{lists} needs one {name}, not {len(matches)}; give PROB's ImageSets as --lists")
    return matches[0]


def _read_image_list(path: Path, splits: Sequence[Dataset], protocol: Protocol) -> Dataset:
    """Return the images of `splits` listed in `path`. Ids stay strings, so VOC's and COCO's differ."""
    samples_by_id = {sample.path.stem: (sample, split.format) for split in splits for sample in split.samples}
    counts = Counter(image_id for _, image_id in read_lines(path))
    if not counts:
        raise KindofError(f"{path} lists no image")
    if missing := format_truncated_list([key for key in counts if key not in samples_by_id], 3):
        raise KindofError(f"{path}: --data has no image {missing}; the lists need all of VOC and COCO")

    formats = sorted({samples_by_id[image_id][1] for image_id in counts})
    samples = []
    for image_id, repeat_count in counts.items():
        sample, data_format = samples_by_id[image_id]
        # The published protocol adds 1 to the coordinates of any set but pure VOC, whose own are 1-based.
        offset = int(protocol == "published" and data_format == "voc" and formats != ["voc"])
        samples.append(replace(sample, boxes=sample.boxes - offset, repeat_count=repeat_count))
    used_splits = [split for split in splits if split.format in formats]
    classes = list(index_names(name for split in used_splits for name in split.classes).values())
    return Dataset(path, "+".join(formats), path.stem, samples, classes, {}, used_splits[0].class_ids, [])
