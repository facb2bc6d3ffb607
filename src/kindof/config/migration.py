"""Conversion between formats of `model.json`."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from kindof.config.base import merge_settings

# The values that format 1 left to constants, so that changing a default does not change a format 1 model.
_SETTINGS_PATH = Path(__file__).parent / "format_1_settings.json"

# The keys of format 1, in its order, for the top level ("") and for each section that has gained keys.
_FORMAT_1_KEYS = {
    "": "format_version classes class_ids groups senses novelty dismisses backbone preprocessing thresholds"
    " calibrated recipe origin data lessons exemplars validation",
    ".backbone": "id revision width patch resnet",
    ".recipe": "name network head backbone size seed batch precision queries dropout mosaics hidden epochs"
    " refiner_epochs head_epochs learning_rate head_learning_rate weight_decay rarity_power plenty"
    " loss_weights mining taro prob flat detr rcnn selection augmentation schedule",
    ".recipe.mining": "proposals per_image soft_labels gate self_training",
    ".recipe.taro": "objectness relabel couple temperature",
    ".recipe.detr": "width encoder_layers decoder_layers feed_forward",
    ".recipe.rcnn": "pyramid_width width regions",
    ".recipe.augmentation": "flip crop smallest colour",
}

# Training settings that a stored format 2 recipe may have, and that nothing reads.
_RETIRED_KEYS = {
    "pretraining": "range_images",
    "training": "max_auto_init_images auto_init_sample_size",
    "incremental": "head_epochs min_head_steps head_lr_multiplier exemplars_per_step max_negative_score"
    " prototype_views prototype_quantile overlap_threshold dismissed_few_shot_weight"
    " context_swap_probability max_mix_fraction noise_scale",
}


def delete_retired_keys(content: dict[str, Any]) -> None:
    """Delete `_RETIRED_KEYS` from the recipe in the parsed `model.json` `content`."""
    recipe = content.get("recipe")
    for name, keys in _RETIRED_KEYS.items():
        if isinstance(recipe, dict) and isinstance(section := recipe.get(name), dict):
            recipe[name] = {key: value for key, value in section.items() if key not in keys.split()}


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed format 1 `model.json` `content` as format 2. The caller validates the result."""
    settings = json.loads(_SETTINGS_PATH.read_bytes())
    paper_ranking = settings.pop("paper_ranking")
    migrated = merge_settings(settings, content) | {"format_version": 2}
    match content:
        case {"data": [{"format": "yolo"}], "class_ids": class_ids}:  # with more data sets, ids may be COCO's
            migrated["yolo_class_ids"] = class_ids
    recipe = migrated["recipe"]
    if isinstance(recipe, dict) and recipe["name"] == "default":
        migrated["recipe"] = recipe | {"name": "strict"}
    if isinstance(recipe, dict) and recipe["network"] != "dino" and isinstance(recipe["selection"], dict):
        migrated["postprocess"] = settings["postprocess"] | {"ranking": paper_ranking | recipe["selection"]}
    return migrated


def dump_format_1(spec: BaseModel) -> str | None:
    """Return the `ModelSpec` `spec` as compact format 1 JSON, or None if that would lose a setting.

    Digests of this text identify stored predictions, which therefore stay valid for a migrated model.
    `default_precision` is ignored, because those digests include the actual precision.
    """
    content = _select_format_1_keys(spec.model_dump(mode="json"), "") | {"format_version": 1}
    if spec.model_dump()["backbone"]["vit"]:
        return None
    if content["recipe"]["name"] == "strict":
        content["recipe"]["name"] = "default"
    restored = spec.model_validate(migrate_format_1(content))
    ignored = {"default_precision"}
    is_lossless = restored.model_dump(exclude=ignored) == spec.model_dump(exclude=ignored)
    return to_json(content).decode() if is_lossless else None


def _select_format_1_keys(section: Any, path: str) -> Any:
    if path not in _FORMAT_1_KEYS:
        return section
    return {key: _select_format_1_keys(section[key], f"{path}.{key}") for key in _FORMAT_1_KEYS[path].split()}
