"""Which weights may enter a benchmark, and the track that their results belong to."""

from collections.abc import Sequence
from typing import Literal

from kindof.config import ModelSpec, Recipe
from kindof.errors import KindofError, format_truncated_list
from kindof.model.files import find_model
from kindof.networks.backbones.pretrained import resolve_pretrained
from kindof.system.filesystem import PathLike
from kindof.taxonomy import index_names, normalize_name

Track = Literal["strict", "teacher-assisted"]

_DEFAULT_START = "voc"


def get_track(spec: ModelSpec, uses_namer: bool) -> Track:
    """Return `strict` only if no teacher has influenced the model of `spec`, or labels its unknowns."""
    supervision = spec.supervision
    return "strict" if supervision and not supervision.teachers and not uses_namer else "teacher-assisted"


def choose_start(recipe: PathLike | Recipe, backbone: PathLike | None, classes: Sequence[str]) -> str | None:
    """Return the default `--from`: the shipped model, if `recipe` suits it and it has only seen `classes`."""
    if backbone is not None or not Recipe.load(recipe).has_query_decoder:
        return None
    return None if _find_leak(ModelSpec.load(find_model(_DEFAULT_START)), classes) else _DEFAULT_START


def check_model(name: PathLike, spec: ModelSpec, classes: Sequence[str]) -> None:
    """Raise `KindofError` if the model `name`, an ancestor or its backbone saw labels outside `classes`."""
    if leak := _find_leak(spec, classes):
        raise KindofError(f"the benchmark refuses {name}: {leak}")
    check_backbone(spec.backbone.id)


def check_backbone(name: PathLike) -> None:
    """Raise `KindofError` if the configuration of the backbone `name` shows that it was trained on labels."""
    if str(name) in {
        Recipe.load(recipe).backbone for recipe in ("strict", "taro")
    }:  # both are self-supervised
        return
    config = resolve_pretrained(str(name), Recipe().backbone).config
    has_task_head = any("For" in architecture for architecture in config.architectures or ())
    if has_task_head or (config.model_type == "timm_wrapper" and config.num_labels):
        raise KindofError(
            f"the benchmark refuses the backbone '{name}': it was trained on class labels, which may include"
            " the unknown classes; use a self-supervised one, such as the recipe's default"
        )


def _find_leak(spec: ModelSpec, classes: Sequence[str]) -> str | None:
    supervision = spec.supervision
    allowed_keys = index_names(classes)
    # Any other class is a leak, since it may be a later one under another name.
    seen_classes = supervision.classes if supervision else spec.classes
    if leaked := format_truncated_list([n for n in seen_classes if normalize_name(n) not in allowed_keys]):
        return f"it or an ancestor was trained on labels of {leaked}, which this task does not know"
    if supervision is None:
        ancestor = spec.origin.name if spec.origin else spec.recipe.pretraining.detector
        return f"it descends from {ancestor}, whose labels model.json does not record as `ancestry`"
    return None
