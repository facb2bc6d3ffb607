"""A benchmark's output directory: the path of each model, and checks that existing ones match the run."""

import filecmp
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from kindof.benchmarking.tasks import Task, compute_dataset_key
from kindof.benchmarking.tracks import check_model
from kindof.config import BackboneSpec, ModelSpec, Recipe
from kindof.config.model_spec import BACKBONE_FILE, CHECKPOINT_FILE, MODEL_FILES, SPEC_FILE, WEIGHTS_FILE
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import compute_file_digest, list_files, stage_output_directory, write_atomically
from kindof.system.parsing import read_lines
from kindof.system.progress import log
from kindof.taxonomy import Taxonomy, index_names, normalize_name

REPORT_FILES = "results.json", "results.md", "results.png"


@dataclass(frozen=True)
class TaskDirectory:
    """The model directory of one seed and task, under the output directory `root`."""

    root: Path
    seed: int
    number: int
    depth: int | None = None

    @property
    def path(self) -> Path:
        name = f"depth-{self.depth}" if self.depth else f"task-{self.number}"
        return self.root / f"seed-{self.seed}" / name

    @property
    def previous(self) -> "TaskDirectory":
        return TaskDirectory(self.root, self.seed, self.number - 1)

    def get_status(self) -> tuple[bool, bool]:
        """Return (is_finished, is_interrupted) for the training run in this directory."""
        return (self.path / SPEC_FILE).is_file(), (self.path / CHECKPOINT_FILE).is_file()

    def compute_model_key(self) -> str:
        return compute_model_key(self.path)

    def copy_model(self, source: Path) -> None:
        """Copy the model in `source` here, unless this directory has a finished model."""
        if (self.path / SPEC_FILE).is_file():
            return
        with stage_output_directory(self.path, SPEC_FILE) as directory:
            for path in _list_model_files(source):
                shutil.copyfile(path, directory / path.name)

    def write_taxonomy(self, taxonomy: Taxonomy) -> Path:
        path = self.path.with_suffix(".yaml")
        write_text(path, taxonomy.to_yaml().rstrip("\n"))
        return path

    def write_parent_key(self) -> None:
        """Record the key of the previous task's model, from which this one is learned."""
        write_text(self.path.with_suffix(".from"), self.previous.compute_model_key())

    def is_parent_unchanged(self) -> bool:
        """Return whether the previous task's model exists, and has the recorded key if there is one."""
        path = self.path.with_suffix(".from")
        is_finished, _ = self.previous.get_status()
        if not is_finished or not path.exists():
            return is_finished
        return list(read_lines(path)) == [(1, self.previous.compute_model_key())]


def compute_model_key(directory: Path) -> str:
    return compute_cache_key(*map(compute_file_digest, _list_model_files(directory)))


def _list_model_files(directory: Path) -> list[Path]:
    return [directory / name for name in MODEL_FILES if (directory / name).is_file()]


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def prepare_workspace(
    root: Path,
    name: str,
    tasks: list[Task],
    seeds: Sequence[int],
    recipe: Recipe,
    backbone: BackboneSpec | None,
    size: int,
    start: Path | None,
) -> None:
    """Record the run's options in `root`. Raises `KindofError` if it has models that contradict them."""
    options = {
        "benchmark": name,
        "data": list(dict.fromkeys(compute_dataset_key(task.training) for task in tasks)),
        "recipe": recipe.model_dump(mode="json", exclude_defaults=True, exclude={"seed"}),
        "backbone": backbone and backbone.revision,
        "size": size,
        "initial model": start and compute_model_key(start),
    }
    options_path = root / "options.json"
    if not options_path.exists():
        if existing := [file_name for file_name in REPORT_FILES if (root / file_name).exists()]:
            raise KindofError(f"{root} already contains {format_truncated_list(existing)}; use another --out")
    elif any(root.glob("seed-*/*-*/*")):
        with translate_read_errors(options_path, TypeError):
            stored = dict(json.loads(options_path.read_bytes()))
        if changed := format_truncated_list([key for key in options if stored.get(key) != options[key]]):
            raise KindofError(f"the run in {root} differs in its {changed}; repeat it, or use another --out")

    for seed, task in product(seeds, tasks):
        directory = TaskDirectory(root, seed, task.number, task.depth)
        path = directory.path
        is_finished, is_interrupted = directory.get_status()
        if not (is_finished or is_interrupted):
            if path.is_file() or list_files(path):
                raise KindofError(f"{path} is neither a model nor an unfinished run; move or delete it")
        elif task.previous_classes and not directory.is_parent_unchanged():
            raise KindofError(
                f"{path} was not learned from the model now in {directory.previous.path};"
                " delete it and the later tasks to learn them again"
            )
        elif is_finished:
            spec = ModelSpec.load(path)
            if mismatch := find_mismatch(spec, task, backbone, size):
                raise KindofError(f"{path} does not match {task.name}: {mismatch}")
            check_model(path, spec, task.previous_classes + task.classes)
            if task.number == 1 and not start and not spec.recipe.is_resolved_from(recipe.changed(seed=seed)):
                log.warning("%s was trained with another seed or recipe, and is used unchanged.", path)
    write_text(options_path, json.dumps(options, indent=1))


def has_other_first_model(root: Path, start: Path, is_copied: bool) -> bool:
    """Return whether `root` has a Task 1 model that is not trained from `start`, or not its copy."""
    file_name = WEIGHTS_FILE if is_copied else BACKBONE_FILE
    paths = [path.with_name(file_name) for path in root.glob(f"seed-*/task-1/{SPEC_FILE}")]
    return not all(path.is_file() and filecmp.cmp(path, start / file_name, shallow=False) for path in paths)


def find_mismatch(spec: ModelSpec, task: Task, backbone: BackboneSpec | None, size: int) -> str | None:
    """Return why the model of `spec` cannot be the model of `task`, or None if it can."""
    actual = index_names(spec.classes)
    expected = index_names(task.previous_classes + task.classes)
    if extra := [name for key, name in actual.items() if key not in expected]:
        return f"it has the extra classes {format_truncated_list(extra)}"
    if missing := [name for key, name in expected.items() if key not in actual]:
        return f"it lacks the classes {format_truncated_list(missing)}"
    if _normalize_groups(spec.taxonomy) != _normalize_groups(task.taxonomy):
        return "its taxonomy is not the benchmark's"
    if backbone and backbone.revision != spec.backbone.revision:
        return f"its backbone is {spec.backbone.id}; give that as --backbone"
    if spec.backbone.round_size(size) != spec.preprocessing.size:
        return f"its size is {spec.preprocessing.size}; give that as --size"
    return None


def _normalize_groups(taxonomy: Taxonomy) -> dict[str, set[str]]:
    return {normalize_name(name): set(index_names(members)) for name, members in taxonomy.groups.items()}
