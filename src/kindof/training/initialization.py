"""The spec and the weights that a `train` or `learn` run starts with."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from kindof.config import BackboneSpec, DataSummary, ModelSpec, Origin, Preprocessing, Recipe
from kindof.config.model_spec import NAMER_FILE
from kindof.data import count_seen_images
from kindof.errors import KindofError
from kindof.heads import Head
from kindof.heads.namer import drop_state_inputs
from kindof.heads.probes import LabelProbes
from kindof.model.files import InheritedArtifacts, find_model, import_head, read_network_weights
from kindof.model.module import Model
from kindof.networks.backbones.pretrained import has_revision, resolve_pretrained
from kindof.networks.box_ops import compute_area
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.taxonomy import (
    Taxonomy,
    add_classes,
    index_names,
    normalize_name,
    regroup_classes,
    select_taxonomy,
    with_senses,
)
from kindof.training.inputs import Example, TrainingData, build_image_targets
from kindof.training.inputs.splits import merge_yolo_ids
from kindof.training.state import DISMISS_LABEL

_DEFAULT_INITIAL_MODEL = "coco"


def load_training_recipe(
    recipe: PathLike | Recipe, start: PathLike | None, backbone: PathLike | None = None
) -> tuple[Recipe, PathLike | None]:
    """Return `recipe` and its initial model, where `default` is the recipe that suits the model `start`.

    Without `start`, a transformer recipe starts from the shipped model. `default` is `strict` if that model
    cannot be used: with `start` "none", with a `backbone`, or with settings that its network lacks.

    Raises:
        KindofError: `recipe` or `start` is invalid, or the recipe needs a pretrained model.
    """
    if start is not None and start != "none":
        is_pretrained = ModelSpec.load(find_model(start)).recipe.has_query_decoder
        return Recipe.load(recipe, default="transformer" if is_pretrained else "strict"), start
    if start is None and backbone is None and Recipe.load(recipe).has_query_decoder:
        return Recipe.load(recipe, default="transformer"), _DEFAULT_INITIAL_MODEL
    loaded = Recipe.load(recipe, default="strict")
    if loaded.has_query_decoder:
        raise KindofError(
            f"network={loaded.network!r} starts from a pretrained model, with its backbone;"
            " omit --from none and --backbone, or use the strict recipe"
        )
    return loaded, None


def choose_input_size(data: TrainingData, recipe: Recipe) -> int:
    """Return the recipe's size or, for small objects in larger images, the first of its `larger_sizes`."""
    config = recipe.transformer
    samples = [example.sample for example in data.training_examples]
    boxes = [build_image_targets(example, data.classes).boxes for example in data.training_examples]
    side_fraction = float(compute_area(torch.cat(boxes)).median().sqrt())
    image_side = np.median([max(sample.width, sample.height) for sample in samples])
    size = recipe.size
    for larger_size in config.larger_sizes:
        if size * side_fraction < config.min_median_side_length and size < larger_size <= image_side:
            size = larger_size
    if size != recipe.size:
        message = "The median object is %.0f pixels at size %d, so the size is %d; --size overrides it."
        log.info(message, recipe.size * side_fraction, recipe.size, size)
    return size


class InitialWeights:
    """The weights of `train --from model`. Raises `KindofError` if `backbone` or `recipe` conflicts."""

    def __init__(self, model: PathLike, backbone: PathLike | None, recipe: Recipe) -> None:
        self._directory = find_model(model)
        self._spec = spec = ModelSpec.load(self._directory)
        if conflict := recipe.find_start_conflict(spec.recipe):
            advice = "the model's value" if recipe.has_query_decoder else "a compatible model, or --from none"
            raise KindofError(f"--from {model} {conflict}; use {advice}")
        self.backbone = spec.backbone
        if backbone:
            name, revision, _ = resolve_pretrained(str(backbone), spec.backbone.id)
            if revision != self.backbone.revision and not has_revision(Path(name), self.backbone.revision):
                raise KindofError(
                    f"{model} has another backbone than {backbone}; omit it, or give no initial model"
                )
            self.backbone = self.backbone.model_copy(update={"id": name})  # a directory needs no download
        self._network_weights = read_network_weights(self._directory)
        digest = hashlib.sha256(save(self._network_weights)).hexdigest()
        self._origin = Origin(name=Path(model).resolve().name, weights=digest)
        self.inherited = InheritedArtifacts.load(self._directory)

    def build_model(self, spec: ModelSpec, head_class: type[Head] | None) -> tuple[Model, ModelSpec]:
        """Return the model of `spec` with these weights, and `spec` with its `origin`."""
        spec = spec.model_copy(update={"origin": self._origin, "ancestry": self._spec.supervision})
        if spec.recipe.has_query_decoder:  # its head and calibration were fitted to its network, so they stay
            model, _ = extend_model(Model.load(self._directory, self._spec), self._spec, spec)
            kept = {"thresholds": self._spec.thresholds, "postprocess": self._spec.postprocess}
            return model, spec.model_copy(update=kept | {"discovery": self._spec.discovery})
        model = Model.build(spec, head_class)
        # Not strict: the initial model lacks the weights of a backbone that this recipe fine-tunes.
        model.network.load_state_dict(self._network_weights, strict=False)
        return model, spec

    def get_artifacts_after_tuning(self) -> InheritedArtifacts:
        """Return `inherited`, with a namer that stays valid when the network above the backbone is tuned."""
        recipe = self._spec.recipe
        if not (self.inherited.namer and recipe.has_query_decoder):
            return self.inherited
        namer = drop_state_inputs(self._directory / NAMER_FILE, recipe.transformer.width)
        return self.inherited._replace(namer=namer)

    def warn_about_overlap(self, validation: Sequence[Example]) -> None:
        """Log a warning if the initial model's training data contains any `validation` image."""
        fingerprints = (example.fingerprint for example in validation)
        counts = count_seen_images(fingerprints, self.inherited.training_image_hashes)
        if duplicate_count := counts.training + counts.unrecorded:
            message = "The %s model was trained on %d of the %d validation images, which inflates scores."
            log.warning(message, self._origin.name, duplicate_count, len(validation))


def find_custom_head(recipe: Recipe) -> type[Head] | None:
    """Import the custom head that `recipe` names. Pass only a caller's recipe, never a stored model's."""
    return import_head(recipe.head) if recipe.has_custom_head else None


def build_spec(
    data: TrainingData, taxonomy_path: PathLike | None, backbone: BackboneSpec, size: int, recipe: Recipe
) -> ModelSpec:
    """Return the spec of an untrained model for the classes in `data`."""
    taxonomy = select_taxonomy(data.classes, data.supercategories, taxonomy_path)
    classes = [taxonomy.get_spelling(name) for name in data.classes]
    return ModelSpec(
        classes=classes,
        class_ids=dict(zip(classes, data.class_ids, strict=True)),
        yolo_class_ids=merge_yolo_ids(data.yolo_ids, classes),
        groups=taxonomy.groups,
        senses=with_senses(taxonomy, classes).senses,
        novelty=compute_few_shot_weights(classes, data.summaries, recipe.plenty),
        backbone=backbone,
        preprocessing=Preprocessing.for_backbone(backbone, size),
        recipe=recipe,
        data=data.summaries,
    )


def extend_spec(
    previous: ModelSpec, data: TrainingData, groups: Taxonomy | None, recipe: Recipe
) -> ModelSpec:
    """Return `previous` with the new classes of `data` appended, regrouped by `groups` if it is given.

    Existing classes keep their indices, spellings and ids. A new class keeps its id unless that is in use.
    """
    known_keys = set(index_names(previous.classes))
    has_dismissals = DISMISS_LABEL in index_names(data.classes) and DISMISS_LABEL not in known_keys
    new_ids = {
        name: class_id
        for name, class_id in zip(data.classes, data.class_ids, strict=True)
        if normalize_name(name) not in known_keys | {DISMISS_LABEL}
    }
    classes = [*previous.classes, *new_ids]
    taxonomy = add_classes(previous.taxonomy, previous.classes, list(new_ids), data.supercategories)
    taxonomy = taxonomy.with_spellings(classes)
    if groups:
        taxonomy = regroup_classes(with_senses(taxonomy, classes), classes, groups)

    used_ids = list(previous.class_ids.values())
    integer_ids = [class_id for class_id in [*used_ids, *new_ids.values()] if isinstance(class_id, int)]
    unused_ids = itertools.count(1 + max(integer_ids, default=0))
    class_ids = dict(previous.class_ids)
    for name, class_id in new_ids.items():
        class_ids[name] = next(unused_ids) if class_id in used_ids else class_id

    yolo_ids = [previous.yolo_class_ids, *data.yolo_ids] if previous.yolo_class_ids else []

    summaries = [*previous.data, *data.summaries]
    box_count = recipe.plenty or (recipe.incremental.few_shot_box_count if recipe.has_feature_memory else 0)
    data_keys = index_names(data.classes)
    labels = [
        name for name in [*classes, *[DISMISS_LABEL] * has_dismissals] if normalize_name(name) in data_keys
    ]
    probe_labels = dict.fromkeys([*previous.probe_labels, *labels] if recipe.has_feature_memory else [])
    changes = {
        "probe_labels": list(probe_labels),
        "classes": classes,
        "class_ids": class_ids,
        "yolo_class_ids": merge_yolo_ids(yolo_ids, classes),
        "groups": taxonomy.groups,
        "senses": with_senses(taxonomy, classes).senses,
        "novelty": compute_few_shot_weights([*previous.novelty, *new_ids], summaries, box_count),
        "lessons": previous.lessons + 1,
        "dismisses": previous.dismisses or has_dismissals,
        "data": summaries,
        "validation": {},
        "recipe": recipe,
        "default_precision": "bf16",
    }
    return previous.model_copy(update=changes)


def extend_model(previous: Model, previous_spec: ModelSpec, spec: ModelSpec) -> tuple[Model, Tensor]:
    """Return a model for `spec` with the weights of `previous`, and [N] each node's previous index or -1."""
    previous_indices = {key: index for index, key in enumerate(_list_node_keys(previous_spec))}
    node_sources = torch.tensor([previous_indices.get(key, -1) for key in _list_node_keys(spec)])
    model = Model.build(spec, type(previous.head))
    weights = previous.state_dict()
    for name, tensor in model.head.classifier.state_dict(prefix="head.classifier.").items():
        rows = node_sources[: len(tensor)]  # a head without groups has rows for the classes only
        tensor[rows >= 0] = weights[name][rows[rows >= 0]]
        weights[name] = tensor
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("head.probes.")}
    if model.head.probes is not None:
        weights |= _extend_probes(previous.head.probes, model.head.probes, node_sources)
    model.load_state_dict(weights)
    return model, node_sources


def _extend_probes(
    previous: LabelProbes | None, probes: LabelProbes, node_sources: Tensor
) -> dict[str, Tensor]:
    """Return the weights of `probes`, whose first rows are those of `previous`."""
    probes.has_head_score.copy_(node_sources >= 0)
    if previous is not None:
        probes.has_head_score *= previous.has_head_score[node_sources]
        for tensor, previous_tensor in zip(probes.parameters(), previous.parameters(), strict=True):
            tensor.data[: len(previous_tensor)] = previous_tensor.data
    return probes.state_dict(prefix="head.probes.")


def _list_node_keys(spec: ModelSpec) -> list[str]:
    keys = [normalize_name(name) for name in spec.taxonomy.list_nodes(spec.classes)]
    return [*keys, ""] if spec.dismisses else keys


def compute_few_shot_weights(
    classes: Iterable[str], summaries: Sequence[DataSummary], min_box_count: int
) -> dict[str, float]:
    """Return `1 - box count / min_box_count` for each of `classes` with under `min_box_count` boxes."""
    box_counts = Counter[str]()
    for summary in summaries:
        box_counts.update({normalize_name(name): count for name, count in summary.boxes.items()})
    counts = {name: box_counts[normalize_name(name)] for name in classes}
    return {
        name: round(1 - count / min_box_count, 3) for name, count in counts.items() if count < min_box_count
    }
