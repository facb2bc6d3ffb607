"""`learn`: create a model from a previous model and additional data."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from kindof.config import ModelSpec
from kindof.config.model_spec import WEIGHTS_FILE
from kindof.data import to_path_list
from kindof.errors import KindofError, format_truncated_list
from kindof.heads import Head
from kindof.model.feature_memory import FeatureMemory
from kindof.model.files import InheritedArtifacts, find_model, import_head
from kindof.model.module import Model
from kindof.runtime import select_device
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import PathLike, compute_file_digest
from kindof.system.progress import log
from kindof.system.threads import apply_threads_argument
from kindof.taxonomy import Taxonomy, index_names, normalize_name
from kindof.training.incremental.self_check import CheckRetention, read_check_data
from kindof.training.initialization import extend_model, extend_spec
from kindof.training.inputs import TrainingData, read_training_data
from kindof.training.output_directory import (
    TrainingResult,
    check_distinct_directories,
    compute_run_key,
    lock_run_directory,
)
from kindof.training.pipeline import run_pipeline
from kindof.training.state import DISMISS_LABEL, PreviousModel, TrainingState
from kindof.training.trainer import Trainer


@apply_threads_argument
def learn(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: PathLike,
    split: str | None = None,
    classes: str | Sequence[str] | None = None,
    taxonomy: PathLike | None = None,
    replay: PathLike | Sequence[PathLike] = (),
    check: PathLike | None = None,
    max_loss: float = 5,
    head: type[Head] | str | None = None,
    proposals: PathLike | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    cache_gb: float = 20,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> TrainingResult:
    """Add classes to a model, or more examples of its classes. The other arguments are as in `train`.

    Args:
        data: One or more data sets, which need to label only the new classes.
        out: The model directory to write.
        model: The previous model, which is not modified.
        taxonomy: A taxonomy YAML file that regroups the classes.
        replay: The previous training data, or "none". Required if `model` has no feature memory.
        check: A data set on which both models are scored, in addition to the memory or `replay`.
        max_loss: The points of AP50 that the old classes may lose, on average and individually.
        head: The class of a custom head, or its `module:Class` name.
        threads: The maximum number of CPU threads, for the whole process; by default all cores.

    Raises:
        KindofError: If an argument or the data is invalid, `out` is in use, or training diverges.
        ForgettingError: If the loss exceeds `max_loss`. The checkpoint remains, for `resume`.
    """
    if not 0 <= max_loss <= 100:
        raise KindofError(f"--max-loss must be from 0 to 100 points of AP, not {max_loss}")
    output_directory = Path(out).expanduser()
    model_directory = find_model(model)
    device = select_device(device)
    check_distinct_directories(model_directory, output_directory, "learn")
    previous_spec = ModelSpec.load(model_directory)
    recipe = previous_spec.recipe
    replay_paths = [path for path in to_path_list(replay) if path != "none"]
    memory = None
    if recipe.has_feature_memory:
        if replay_paths or proposals:
            log.info("This model learns from its feature memory, so --replay and --proposals are ignored.")
        replay_paths = []
        memory = FeatureMemory.load(model_directory)
        recipe = recipe.changed(epochs=recipe.incremental.epochs)
    elif not replay:
        raise KindofError(
            f"{model} has no feature memory; pass its training data as --replay DATA, or --replay none"
        )
    inherited = InheritedArtifacts.load(model_directory)
    mining = None if proposals is None else {"proposals": os.fspath(proposals)}
    recipe = recipe.changed(seed=seed, mining=mining).with_epochs(epochs, previous_spec.lessons + 1)
    target_taxonomy = None if taxonomy is None else Taxonomy.load(taxonomy)

    with lock_run_directory(output_directory, resume, overwrite), torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        previous_model = Model.load(model_directory, previous_spec, head_class=import_head(head))
        new_data = read_training_data(to_path_list(data), split, classes, recipe.inputs, incremental=True)
        spec = extend_spec(previous_spec, new_data, target_taxonomy, recipe)
        if spec.dismisses and not recipe.has_feature_memory:
            raise KindofError(
                f"only a model with a feature memory can learn to {DISMISS_LABEL}; remove those boxes"
            )
        all_data = new_data
        replay_data = None
        if replay_paths:
            replay_data = _read_replay_data(replay_paths, previous_spec, spec)
            all_data = replace(
                new_data,
                validation=new_data.validation + replay_data.all_examples,
                errors=new_data.errors + replay_data.errors,
            )
        check_data = None if check is None else read_check_data(check, spec, all_data.errors)
        new_model, node_sources = extend_model(previous_model, previous_spec, spec)
        weights_digest = compute_file_digest(model_directory / WEIGHTS_FILE)
        run_key = compute_cache_key(compute_run_key(spec, all_data), weights_digest)
        trainer = Trainer(new_model, recipe, device, output_directory, run_key, resume)
        previous = PreviousModel(previous_model, previous_spec, node_sources, memory)
        state = TrainingState(new_model, spec, new_data, trainer, cache_gb, previous, replay_data)
        check_stage = CheckRetention(check_data, max_loss)
        spec = run_pipeline(output_directory, state, all_data, inherited, [check_stage])
    return TrainingResult(output_directory, spec, all_data.errors, check_stage.checks)


def _read_replay_data(paths: Sequence[PathLike], previous_spec: ModelSpec, spec: ModelSpec) -> TrainingData:
    data = read_training_data(paths, config=spec.recipe.inputs, allowed_classes=spec.classes)
    labelled_keys = index_names(data.classes)
    if missing := [name for name in previous_spec.classes if normalize_name(name) not in labelled_keys]:
        raise KindofError(
            f"--replay has no box of {format_truncated_list(missing)}; give the data of every previous task"
        )
    return data
