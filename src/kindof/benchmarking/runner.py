"""`benchmark`: train and evaluate each task in order, and write the report."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from kindof import training
from kindof.benchmarking.lvis import DEFAULT_DEPTHS, read_lvis
from kindof.benchmarking.scoring import evaluate_tasks
from kindof.benchmarking.summary import Summary, plot_summary
from kindof.benchmarking.tasks import TASK_CLASSES, Task, get_dataset_name, limit_training_images, read_tasks
from kindof.benchmarking.tracks import check_backbone, check_model, choose_start
from kindof.benchmarking.workspace import (
    REPORT_FILES,
    TaskDirectory,
    find_mismatch,
    has_other_first_model,
    prepare_workspace,
    write_text,
)
from kindof.config import ModelSpec, Recipe
from kindof.data import InMemoryDataset
from kindof.errors import KindofError
from kindof.evaluation import Protocol
from kindof.model.files import find_model
from kindof.networks.build import resolve_backbone
from kindof.runtime import select_device
from kindof.system.distributed import run_on_main_process
from kindof.system.filesystem import PathLike, write_atomically
from kindof.system.progress import log
from kindof.system.threads import apply_threads_argument
from kindof.taxonomy import MAX_DEPTH
from kindof.training.initialization import find_custom_head

_FitModel = Callable[..., "training.TrainingResult"]


@apply_threads_argument
def benchmark(
    name: str,
    data: PathLike,
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "default",
    start: PathLike | None = None,
    train_images: int | None = None,
    tasks: str | Sequence[int] | None = None,
    depths: str | Sequence[int] | None = None,
    seeds: str | Sequence[int] = (0,),
    protocol: Protocol = "standard",
    namer: bool = False,
    lists: PathLike | None = None,
    backbone: PathLike | None = None,
    size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Summary:
    """Run or resume the benchmark `name`: `m-owodb`, `s-owodb` or `lvis`.

    Args:
        data: The directory that contains the data sets.
        out: The output directory. Finished models and scores in it are reused.
        recipe, backbone, size, device: As for `train`.
        start: The initial model (`--from`), or "none". By default it is the shipped `voc`, where that has
            no label of a later task, and suits `recipe`.
        train_images: The maximum number of training images of each task; by default all.
        tasks: The OWODB tasks to evaluate; by default all. Earlier tasks are trained too.
        depths: The taxonomy depths for `lvis`.
        seeds: Each seed gives one run.
        protocol, namer: As for `evaluate`.
        lists: The directory of the official OWODB image lists.
        threads: The maximum number of CPU threads, for the whole process; by default all cores.

    Raises:
        KindofError: If an argument or the data is invalid, any weights have seen a later task's labels, or
            `out` contains a run with other options.
    """
    if name not in (*TASK_CLASSES, "lvis"):
        raise KindofError(f"no benchmark '{name}'; choose {', '.join(TASK_CLASSES)} or lvis")
    unsupported = {"--tasks": tasks, "--lists": lists} if name == "lvis" else {"--depths": depths}
    for option, value in unsupported.items():
        if value is not None:
            raise KindofError(f"{name} takes no {option}; omit it")
    if protocol not in get_args(Protocol):
        raise KindofError(f"no protocol '{protocol}'; choose standard or published")
    all_tasks = range(1, 2 if name == "lvis" else len(TASK_CLASSES[name]) + 1)
    evaluated_tasks = _parse_numbers(all_tasks if tasks is None else tasks, all_tasks, "--tasks")
    depths = _parse_numbers(DEFAULT_DEPTHS if depths is None else depths, range(2, MAX_DEPTH + 1), "--depths")
    seeds = _parse_numbers(seeds, range(2**32), "--seeds")
    device = select_device(device)
    if train_images is not None and train_images < 1:
        raise KindofError(f"--train-images must be 1 or more, not {train_images}")
    root = Path(out).expanduser()
    if root.is_file():
        raise KindofError(f"{root} is a file; --out takes a directory")
    has_overrides = recipe != "default" or size is not None or backbone is not None
    if start is None and name in TASK_CLASSES:
        start = choose_start(Recipe.load(recipe, name), backbone, TASK_CLASSES[name][0])
        if start and has_other_first_model(root, find_model(start), is_copied=not has_overrides):
            start = None
    start_directory = None if start is None or start == "none" else find_model(start)
    start_spec = ModelSpec.load(start_directory) if start_directory else None
    is_pretrained = bool(start_spec and start_spec.recipe.has_query_decoder)
    recipe = Recipe.load(recipe, name, default="transformer" if is_pretrained else "strict")
    if recipe.has_query_decoder and not start_spec:
        raise KindofError(f"network={recipe.network!r} needs --from a model with no label of a later task")
    if start_spec and name in TASK_CLASSES:  # LVIS's classes are known only after its data is read
        check_model(str(start), start_spec, TASK_CLASSES[name][0])
    elif not start_spec:
        check_backbone(backbone or recipe.backbone)
    head = find_custom_head(recipe)
    backbone_spec = None if backbone is None or start_spec else resolve_backbone(backbone, recipe)

    data_notes: list[str] = []
    if name == "lvis":
        full_plan, test_set, data_notes = read_lvis(Path(data).expanduser(), depths)
    else:
        list_directory = None if lists is None else Path(lists).expanduser()
        full_plan, test_set = read_tasks(name, Path(data).expanduser(), list_directory, protocol)
    is_start_copied = False
    if start_spec:
        if name == "lvis":
            check_model(str(start), start_spec, full_plan[0].classes)
        start_size = start_spec.preprocessing.size
        first_tasks = [task for task in full_plan if task.number == 1]
        mismatches = [find_mismatch(start_spec, task, None, start_size) for task in first_tasks]
        is_start_copied = not (has_overrides or any(mismatches))
        for mismatch in filter(None, mismatches):
            log.info("%s is trained on Task 1 first, since %s.", start, mismatch.partition(";")[0])
        if is_start_copied:
            recipe = start_spec.recipe
            size = start_size
        data_notes.append(_describe_start(str(start), start_spec, is_start_copied))
    size = recipe.size if size is None else size
    plan = full_plan if train_images is None else limit_training_images(full_plan, train_images, size)
    required_tasks = [task for task in plan if task.number <= evaluated_tasks[-1]]
    trained_tasks = [task for task in required_tasks if task.previous_classes or not is_start_copied]
    for task in trained_tasks:
        task.check_boxes()
        data_notes.append(_describe_training(task, full_plan[task.number - 1]))
    run_on_main_process(
        lambda: prepare_workspace(root, name, plan, seeds, recipe, backbone_spec, size, start_directory)
    )

    train_options: dict[str, Any] = {"recipe": recipe, "backbone": backbone, "size": size}
    train = partial(training.train, start=start_directory or "none", device=device, **train_options)
    learn = partial(training.learn, max_loss=100, head=head, device=device)
    results = []
    errors = [error for task in required_tasks for error in task.training.errors]
    for seed in seeds:
        tasks_by_directory = {
            TaskDirectory(root, seed, task.number, task.depth): task for task in required_tasks
        }
        for directory, task in tasks_by_directory.items():
            if start_directory and is_start_copied and not task.previous_classes:
                run_on_main_process(partial(directory.copy_model, start_directory))
            else:
                errors += _train_task(directory, task, train, learn, not recipe.has_feature_memory)
        scored = {key: task for key, task in tasks_by_directory.items() if task.number in evaluated_tasks}
        results += evaluate_tasks(scored, test_set, protocol, namer, device, head)

    errors += [error for result in results for error in result.evaluation["problems"]]
    summary = Summary(name, results, list(dict.fromkeys(errors)), data_notes)
    run_on_main_process(lambda: _write_report(summary, root))
    return summary


def _train_task(
    directory: TaskDirectory, task: Task, train: _FitModel, learn: _FitModel, needs_replay: bool
) -> list[str]:
    """Train or resume the model of `task`, unless it is finished. Return an error per skipped image."""
    is_finished, is_interrupted = run_on_main_process(directory.get_status)
    if is_finished:
        return []
    log.info("Seed %d, %s: training on %s.", directory.seed, task.name, get_dataset_name(task.training))
    if task.previous_classes:
        run_on_main_process(directory.write_parent_key)
        replay = task.build_replay_sets() if needs_replay else []
        fit_model = partial(learn, model=directory.previous.path, replay=[*map(InMemoryDataset, replay)])
    else:
        taxonomy_path = run_on_main_process(partial(directory.write_taxonomy, task.taxonomy))
        fit_model = partial(train, taxonomy=taxonomy_path)
    dataset = InMemoryDataset(task.training)
    return fit_model(dataset, directory.path, seed=directory.seed, resume=is_interrupted).problems


def _describe_start(name: str, spec: ModelSpec, is_copied: bool) -> str:
    parts = [
        f"{part.images:,} {f'labelled images of {part.name}' if part.boxes else 'unlabelled images'}"
        for part in spec.data
    ]
    ancestor = f", starting from {spec.origin.name}" if spec.origin else ""
    verb = "is" if is_copied else "starts from"
    return f"Task 1 {verb} the model {Path(name).name}, which was trained on {' and '.join(parts)}{ancestor}."


def _describe_training(task: Task, full_task: Task) -> str:
    count = len(task.training.samples)
    total = len(full_task.training.samples)
    part = "all" if count == total else f"{count:,} of the"
    return f"{task.name.capitalize()} trains on {part} {total:,} images of {get_dataset_name(task.training)}."


def _parse_numbers(value: str | Sequence[int], allowed: range, option: str) -> list[int]:
    parts = [str(part).strip() for part in (value.split(",") if isinstance(value, str) else value)]
    if not parts or not all(part.isdecimal() and int(part) in allowed for part in parts):
        raise KindofError(f"{option} takes numbers from {allowed[0]} to {allowed[-1]}; got '{value}'")
    return sorted(set(map(int, parts)))


def _write_report(summary: Summary, directory: Path) -> None:
    json_path, markdown_path, plot_path = (directory / name for name in REPORT_FILES)
    write_text(json_path, json.dumps(summary.to_dict(), indent=1))
    write_text(markdown_path, summary.to_markdown())
    if not summary.by_depth:
        with write_atomically(plot_path) as path:
            plot_summary(summary).savefig(path)
