"""Tiny random teachers, and the transformer recipe scaled down to pretrain in seconds."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from kindof import Recipe
from kindof.config.base import merge_settings

TINY_NETWORK = {
    "transformer": {"width": 64, "layer_count": 2, "candidate_count": 128, "losses": {"max_targets": 16}},
    "hidden": 32,
    "queries": 64,
    "size": 112,
    "calibration": {"int8_range_images": 0},
}
SENSES = {"dog": "dog.n.01", "car": "car.n.01", "helmet": "helmet.n.02", "sky": "entity.n.01"}
_EMBEDDING_WIDTH = 16
_SIZES = [{"scale": 1, "weight": 1, "grids": [4, 1, 0]}, {"scale": 0.85, "weight": 1, "grids": [1, 0, 0]}]
_PROFILE = {"batch": 4, "labelling_batch": 4, "memory_images": 16, "phases": [{"until": 1, "sizes": _SIZES}]}
_PRETRAINING = {
    "teacher_image_cost": 4,
    "learning_rate": 5e-3,
    "muon_learning_rate": 8e-3,
    "validation_count": 2,
    "validation_images": 4,
    "namer_width": 32,
    "centroid_count": 4,
    "cpu": _PROFILE,
    "cuda": _PROFILE | {"max_workers": 2},
}


def save_tiny_teachers(directory):
    """Write a SAM 2, a SigLIP image encoder and a vocabulary in `directory`."""
    from transformers import Sam2Config, Sam2Model, SiglipVisionConfig, SiglipVisionModel

    torch.manual_seed(0)
    widths = [8, 16, 32, 64]
    hiera = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1, 1, 1, 1]}
    hiera |= {"model_type": "sam2_hiera_det_model", "num_attention_heads_per_stage": [1, 1, 1, 1]}
    sam_config = Sam2Config(
        vision_config={
            "backbone_config": hiera,
            "backbone_channel_list": widths[::-1],
            "fpn_hidden_size": 32,
        },
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "iou_head_hidden_dim": 32},
    )
    sam = Sam2Model(sam_config)
    for parameter in sam.mask_decoder.output_hypernetworks_mlps.parameters():
        torch.nn.init.normal_(parameter, std=3)  # large mask logits, so that some masks are stable
    sam.save_pretrained(directory / "sam")
    siglip_config = SiglipVisionConfig(
        hidden_size=_EMBEDDING_WIDTH, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    SiglipVisionModel(siglip_config).save_pretrained(directory / "siglip")
    vocabulary = F.normalize(torch.randn(len(SENSES), _EMBEDDING_WIDTH))
    metadata = {"senses": " ".join(SENSES.values()), "names": "\n".join(SENSES), "kinds": "0 0 0 2"}
    save_file({"vocabulary": vocabulary}, directory / "vocabulary", metadata)


def get_teacher_settings(directory):
    """Return the `mining.teachers` section for the files of `save_tiny_teachers`."""
    paths = {name: str(directory / name) for name in ("sam", "siglip", "vocabulary")}
    return paths | {"size": 64, "grid_size": 2, "detector_prompts": 2, "merged_boxes": 12, "crop_size": 32}


def make_pretraining_recipe(teacher_settings, **overrides):
    """Return the transformer recipe with a tiny network and the teachers of `teacher_settings`."""
    settings = TINY_NETWORK | {"mining": {"teachers": teacher_settings}, "pretraining": _PRETRAINING}
    settings = merge_settings(settings, {"precision": "fp32", "calibration": {"max_crop_images": 4}})
    return Recipe.load("transformer").changed(**merge_settings(settings, overrides))
