"""`pretrain`: create a model, including its backbone, from data sets."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from kindof.config import ModelSpec, Recipe
from kindof.data import to_path_list
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.model.files import InheritedArtifacts, find_model
from kindof.pretraining.finalization import build_state, write_pretrained_model
from kindof.pretraining.initialization import build_student, load_dinov2
from kindof.pretraining.labelling import Labeller
from kindof.pretraining.tables import unpack_tables
from kindof.pretraining.trainer import Pretrainer
from kindof.runtime import select_device
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.system.threads import apply_threads_argument
from kindof.teachers import Teachers
from kindof.training.initialization import InitialWeights, build_spec
from kindof.training.inputs import TrainingData, read_training_data
from kindof.training.output_directory import (
    TrainingResult,
    check_distinct_directories,
    compute_run_key,
    lock_run_directory,
)
from kindof.training.stages.calibrate import Validate


@apply_threads_argument
def pretrain(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    start: PathLike | None = None,
    minutes: float | None = None,
    views: int | None = None,
    split: str | None = None,
    classes: str | Sequence[str] | None = None,
    taxonomy: PathLike | None = None,
    recipe: PathLike | Recipe = "default",
    proposals: str | None = None,
    unlabelled: PathLike | Sequence[PathLike] = (),
    backbone: PathLike | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> TrainingResult:
    """Train a backbone and everything above it on COCO, VOC or YOLO data sets.

    Args:
        data: One or more data sets. Each needs to label only its own classes.
        out: The model directory to write.
        start: A pretrained model to continue from (`--from`); by default a stock DINOv2.
        minutes: The budget for labelling and training. Without `views`, the default is 60.
        views: The budget in training views. With `minutes`, the first limit that is reached ends training.
        split: The split to train on; by default each data set's training split.
        classes: The classes to train; by default all. Other objects are treated as unlabelled.
        taxonomy: A taxonomy YAML file; by default the classes are grouped automatically.
        recipe: "default", which here is "transformer", or a YAML file or a `Recipe` based on it.
        proposals: The source of mined boxes: "sam" (the default), "detector" or "none".
        unlabelled: Additional images, used only for mining.
        backbone: The stock DINOv2, as a Hugging Face id or a directory; by default that of `start`.
        size: The model's input side in pixels; by default the recipe's.
        seed: The seed of the initial weights and the views; by default the recipe's.
        device: A PyTorch device; by default the fastest available.
        resume: Continue from the checkpoint in `out`.
        overwrite: Replace the model in `out`.
        threads: The maximum number of CPU threads, for the whole process; by default all cores.

    Raises:
        KindofError: If an argument or the data is invalid, a teacher is unavailable, `out` is in use, or
            training diverges.
    """
    output_directory = Path(out).expanduser()
    device = select_device(device)
    options = {"minutes": minutes, "views": views, "proposals": proposals}
    options = {name: value for name, value in options.items() if value is not None}
    recipe = Recipe.load(recipe, default="transformer").changed(seed=seed, pretraining=options)
    config = recipe.pretraining
    start = None if start == "none" else start
    size = recipe.size if size is None else size
    _check_options(recipe, start, output_directory, has_unlabelled=bool(unlabelled))

    with lock_run_directory(output_directory, resume, overwrite), _configure_torch(torch.device(device)):
        initial = None if start is None else InitialWeights(start, None, recipe)
        dinov2_name = os.fspath(backbone or (initial.backbone.id if initial else recipe.backbone))
        dinov2, backbone_spec = load_dinov2(dinov2_name, recipe, size)
        if initial:
            _check_backbone_shape(initial, dinov2.config.hidden_size, len(dinov2.encoder.layer), dinov2_name)
            backbone_spec = initial.backbone
        teachers = None
        if recipe.pretrains_with_teachers:
            use_sam = config.proposals == "sam"
            teachers = Teachers(recipe.mining.teachers, backbone_spec, torch.device(device), use_sam=use_sam)
        detector = None
        if config.detector:
            detector = Detector.load(config.detector, device=device, size=config.detector_size)
        training_data = read_training_data(
            to_path_list(data), split, classes, recipe.inputs, unlabelled=to_path_list(unlabelled)
        )
        spec = build_spec(training_data, taxonomy, backbone_spec, size, recipe)
        vocabulary = teachers.vocabulary if teachers else None
        inherited = initial.inherited if initial else InheritedArtifacts()
        if initial:
            initial.warn_about_overlap(training_data.validation)
        if inherited.namer and not vocabulary:
            log.warning("Without SigLIP, the namer of %s cannot be trained, so the model has none.", start)
        torch.manual_seed(recipe.seed)
        student, spec = build_student(spec, dinov2, initial, vocabulary)
        if detector:  # its boxes carry what it has learned
            spec = spec.with_ancestor(detector.spec)

        run_key = compute_cache_key(compute_run_key(spec, training_data), device.startswith("cuda"))
        trainer = Pretrainer(student, spec, device, output_directory, run_key, resume)
        trainer.start_run()
        _run_phases(trainer, Labeller(trainer, training_data, teachers, detector), training_data)
        spec = write_pretrained_model(output_directory, trainer, training_data, vocabulary, inherited)
    return TrainingResult(output_directory, spec, training_data.errors)


def _run_phases(trainer: Pretrainer, labeller: Labeller, data: TrainingData) -> None:
    """Train on labels, then on the teachers' images, then on all. A resumed run skips what is finished."""
    config = trainer.config
    namer = trainer.student.namer
    is_pretrained = trainer.spec.origin is not None
    validation = sorted(data.validation, key=lambda example: example.digest)[: config.validation_images]
    validation_data = replace(data, training=[], validation=validation)
    state = build_state(trainer, trainer.spec, trainer.student.backbone, validation_data)

    def validate() -> None:
        with torch.compiler.set_stance("force_eager"):
            Validate().run(state)
        if (mean_ap := state.calibrated_spec.validation.get("map")) is not None:
            log.info("Validation mAP at IoU 0.5 after %d views: %.1f", trainer.view_count, mean_ap)

    label_only_end = 0 if is_pretrained or config.detector else config.label_only_fraction
    label_only_end = 1 if config.proposals == "none" else label_only_end
    embeddings = torch.zeros(1, 0 if namer is None else len(namer.center))
    if trainer.progress < label_only_end:
        pools = labeller.build_pools(labeller.build_label_tables(), use_all_images=False)
        trainer.train_until(label_only_end, pools, embeddings, validate)
    if config.proposals == "none":
        return

    labelled = trainer.get_or_compute("teachers", labeller.label_with_teachers)
    tables = unpack_tables(labelled)
    if namer is not None and len(labelled["embeddings"]):
        embeddings = labelled["embeddings"]
        if not namer.center.any():
            namer.center.copy_(embeddings.mean(dim=0, dtype=torch.float32))
    if not is_pretrained:  # the network must learn the teachers' boxes before it can label other images
        pools = labeller.build_pools(tables, use_all_images=False)
        trainer.train_until(label_only_end + config.self_training.start, pools, embeddings, validate)
    packed = trainer.get_or_compute(
        "self-training", lambda: labeller.label_with_network(tables, labelled["reference"])
    )
    pools = labeller.build_pools(unpack_tables(packed), use_all_images=True)
    trainer.train_until(1, pools, embeddings, validate)


def _check_options(
    recipe: Recipe, start: PathLike | None, output_directory: Path, has_unlabelled: bool
) -> None:
    if not recipe.has_query_decoder:
        raise KindofError(
            f"pretrain needs the transformer network, but the recipe has network={recipe.network!r};"
            " use the transformer recipe, and give another DINOv2 as --backbone"
        )
    if has_unlabelled and recipe.pretraining.proposals == "none":
        raise KindofError("--unlabelled images are used only for mining; omit them, or choose --proposals")
    if start is not None:
        check_distinct_directories(find_model(start), output_directory, "start")
        if not ModelSpec.load(find_model(start)).recipe.has_query_decoder:
            raise KindofError(
                f"--from {start} is not a pretrained model; omit it, or name it in the recipe as"
                " pretraining.detector to use its boxes"
            )


def _check_backbone_shape(initial: InitialWeights, width: int, depth: int, name: str) -> None:
    shape = initial.backbone.vit
    if shape is None or (initial.backbone.width, shape.depth) != (width, depth):
        raise KindofError(f"backbone '{name}' has another shape than that of --from; omit --backbone")


@contextmanager
def _configure_torch(device: torch.device) -> Iterator[None]:
    """Isolate the random state and, with CUDA, select `device` and its fastest kernels within the block."""
    with torch.random.fork_rng(devices=[]):
        if device.type != "cuda":
            yield
            return
        previous = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
        try:
            with torch.cuda.device(device.index if device.index is not None else torch.cuda.current_device()):
                yield
        finally:
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark = previous
