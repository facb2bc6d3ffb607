"""The spec and the weights that a `pretrain` run starts with."""

from typing import Any

from kindof.config import BackboneSpec, ModelSpec, Recipe, Thresholds
from kindof.config.model_spec import NAMER_FILE, VitShape
from kindof.errors import KindofError
from kindof.heads.namer import SemanticNamer, load_namer
from kindof.model.module import Model
from kindof.networks.backbones.dinov2 import resolve_dinov2
from kindof.networks.backbones.pretrained import load_pretrained
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.pretraining.student import Student
from kindof.teachers import Vocabulary
from kindof.training.initialization import InitialWeights

_MLP_RATIO = 4


def load_dinov2(name: str, recipe: Recipe, size: int) -> tuple[Any, BackboneSpec]:
    """Return the stock DINOv2 `name`, and the spec of a copy to fine-tune at `size` pixels.

    Raises:
        KindofError: `name` cannot be loaded, its blocks are not `TunedVit`'s, or `size` is out of range.
    """
    spec = resolve_dinov2(name)
    dinov2 = load_pretrained(spec)
    config = dinov2.config
    if config.model_type != "dinov2" or config.use_swiglu_ffn or config.mlp_ratio != _MLP_RATIO:
        raise KindofError(f"backbone '{name}' has registers or another MLP; give a DINOv2 without them")
    spec = spec.model_copy(update={"patch": recipe.pretraining.patch})
    grid_size = spec.round_size(size) // spec.patch
    shape = VitShape(
        depth=config.num_hidden_layers, head_count=config.num_attention_heads, grid_size=grid_size
    )
    return dinov2, spec.model_copy(update={"vit": shape})


def build_student(
    spec: ModelSpec, dinov2: Any, initial: InitialWeights | None, vocabulary: Vocabulary | None
) -> tuple[Student, ModelSpec]:
    """Return the student, with the weights of `initial` or else of `dinov2`, and its completed `spec`."""
    stock = TunedVit(spec.backbone)
    stock.copy_dinov2(dinov2)
    if initial:
        model, spec = initial.build_model(spec, None)
        backbone = TunedVit.load(spec.backbone)
    else:
        spec = spec.model_copy(update={"thresholds": Thresholds(unknown=Thresholds().known)})
        model = Model.build(spec)
        backbone = TunedVit(spec.backbone)
        backbone.copy_dinov2(dinov2)
    namer = _build_namer(spec, model, vocabulary) if vocabulary else None
    return Student(spec, backbone, model, namer, stock), spec


def _build_namer(spec: ModelSpec, model: Model, vocabulary: Vocabulary) -> SemanticNamer:
    """Return the initial model's namer, or else an untrained one."""
    path = spec.backbone.weights_path and spec.backbone.weights_path.with_name(NAMER_FILE)
    if path and path.is_file() and isinstance(namer := load_namer(path), SemanticNamer):
        return namer
    width = model.network.layout.embedding_width
    centroid_shape = 1, spec.backbone.width
    return SemanticNamer(width, spec.recipe.pretraining.namer_width, vocabulary.embeddings, centroid_shape)
