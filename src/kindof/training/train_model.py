"""`train`: create a model from data sets."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from kindof.config import Recipe
from kindof.data import to_path_list
from kindof.errors import KindofError
from kindof.mining import check_proposal_source
from kindof.model.files import InheritedArtifacts, find_model
from kindof.model.module import Model
from kindof.networks.build import resolve_backbone
from kindof.runtime import select_device
from kindof.system.filesystem import PathLike, list_files
from kindof.system.progress import log
from kindof.system.threads import apply_threads_argument
from kindof.training.initialization import (
    InitialWeights,
    build_spec,
    choose_input_size,
    find_custom_head,
    load_training_recipe,
)
from kindof.training.inputs import TrainingData, plan_views, read_training_data
from kindof.training.output_directory import (
    TrainingResult,
    check_distinct_directories,
    compute_run_key,
    lock_run_directory,
)
from kindof.training.pipeline import run_pipeline
from kindof.training.state import TrainingState
from kindof.training.trainer import Trainer


@apply_threads_argument
def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    split: str | None = None,
    classes: str | Sequence[str] | None = None,
    taxonomy: PathLike | None = None,
    recipe: PathLike | Recipe = "default",
    proposals: PathLike | None = None,
    unlabelled: PathLike | Sequence[PathLike] = (),
    show_mined: PathLike | None = None,
    start: PathLike | None = None,
    backbone: PathLike | None = None,
    epochs: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    cache_gb: float = 20,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> TrainingResult:
    """Train a model on COCO, VOC or YOLO data sets.

    Args:
        data: One or more data sets.
        out: The model directory to write.
        split: The split to train on; by default each data set's training split.
        classes: The classes to train; by default all. Other objects are treated as unlabelled.
        taxonomy: A taxonomy YAML file; by default the classes are grouped automatically.
        recipe: A shipped recipe's name, a YAML file or a `Recipe`.
        proposals: The proposal source for mining, or a COCO results file. Overrides the recipe.
        unlabelled: Additional images, used only for mining.
        show_mined: A directory for a report of the mined boxes.
        start: The model that initializes the network (`--from`), or "none".
        backbone: A Hugging Face id or a directory. Overrides the recipe, as do `epochs`, `size` and `seed`.
        cache_gb: The size limit of the feature cache, in gigabytes.
        device: A PyTorch device; by default the fastest available.
        resume: Continue from the checkpoint in `out`.
        overwrite: Replace the model in `out`.
        threads: The maximum number of CPU threads, for the whole process; by default all cores.

    Raises:
        KindofError: If an argument or the data is invalid, `out` is in use, or training diverges.
    """
    output_directory = Path(out).expanduser()
    device = select_device(device)
    mining = None if proposals is None else {"proposals": os.fspath(proposals)}
    recipe, initial_model = load_training_recipe(recipe, start, backbone)
    recipe = recipe.changed(seed=seed, mining=mining).with_epochs(epochs)
    log.info("Recipe: %s, starting from %s.", recipe.name, initial_model or "the stock backbone")
    head_class = find_custom_head(recipe)
    if backbone is None and recipe.backbone != Recipe.load(recipe.name).backbone:
        backbone = recipe.backbone
    check_proposal_source(recipe.mining.proposals)
    if unlabelled and recipe.mining.proposals == "none":
        raise KindofError("--unlabelled images are used only for mining; omit them, or choose --proposals")
    report_directory = Path(show_mined).expanduser() if show_mined else None
    if report_directory:
        _check_report_directory(report_directory, allow_files=overwrite or resume)
    if initial_model is not None:
        check_distinct_directories(find_model(initial_model), output_directory, "start")

    with lock_run_directory(output_directory, resume, overwrite), torch.random.fork_rng(devices=[]):
        initial = None if initial_model is None else InitialWeights(initial_model, backbone, recipe)
        backbone_name = os.fspath(backbone or recipe.backbone)
        backbone_spec = initial.backbone if initial else resolve_backbone(backbone_name, recipe)
        training_data = read_training_data(
            to_path_list(data), split, classes, recipe.inputs, unlabelled=to_path_list(unlabelled)
        )
        if recipe.has_box_decoder:
            recipe = recipe.resolve_epochs(_compute_min_epochs(recipe, training_data))
        if size is None:
            is_automatic = recipe.has_query_decoder and recipe.size == Recipe.load(recipe.name).size
            size = choose_input_size(training_data, recipe) if is_automatic else recipe.size

        spec = build_spec(training_data, taxonomy, backbone_spec, size, recipe)
        torch.manual_seed(recipe.seed)
        if initial:
            initial.warn_about_overlap(training_data.validation)
            model, spec = initial.build_model(spec, head_class)
        else:
            model = Model.build(spec, head_class)
            model.network.load_pretrained_backbone(spec.backbone)

        run_key = compute_run_key(spec, training_data)
        trainer = Trainer(model, recipe, device, output_directory, run_key, resume)
        state = TrainingState(model, spec, training_data, trainer, cache_gb, show_mined=report_directory)
        inherited = initial.get_artifacts_after_tuning() if initial else InheritedArtifacts()
        spec = run_pipeline(output_directory, state, training_data, inherited)
    return TrainingResult(output_directory, spec, training_data.errors)


def _check_report_directory(directory: Path, allow_files: bool) -> None:
    if directory.is_file() or (list_files(directory) and not allow_files):
        raise KindofError(
            f"{directory} is not an empty directory; choose another --show-mined, or add --overwrite"
        )


def _compute_min_epochs(recipe: Recipe, data: TrainingData) -> int:
    """Return the epoch count at which the labelled views give `auto_min_steps` steps."""
    view_count = sum(
        len(plan_views(examples, recipe.mosaics, recipe.seed, recipe.inputs))
        for examples in data.training
        if examples[0].labelled_keys
    )
    return math.ceil(recipe.training.auto_min_steps * recipe.batch / view_count)
