"""Measure the activation range of every channel of a DINOv2, for int8 quantization.

    python scripts/ranges.py DATA --out DIR [--backbone ID] [--count N]

It reads the images of the train split, and no labels.
"""

from itertools import cycle
from pathlib import Path

import cyclopts
import torch
from safetensors.torch import save_file

from kindof.data import DataSource
from kindof.networks.backbones.dinov2 import Backbone
from kindof.networks.backbones.features import normalize_pixels
from kindof.networks.backbones.quantization import measure_ranges, read_dinov2_block
from kindof.networks.build import resolve_backbone
from kindof.portable.image_io import read_image, resize_image

SIZES = (448, 280, 448, 336)


@torch.no_grad()
def main(data: Path, *, out: Path, backbone: str = "facebook/dinov2-small", count: int = 100) -> None:
    spec = resolve_backbone(backbone)
    network = Backbone(spec)
    samples = DataSource(data).read_split("train").samples
    pairs = zip(samples[:: max(1, len(samples) // count)], cycle(SIZES))
    images = (resize_image(read_image(sample.path), size, size) for sample, size in pairs)
    inputs = (network.vit.embeddings(normalize_pixels(torch.from_numpy(image)[None])) for image in images)
    blocks = [read_dinov2_block(block) for block in network.vit.encoder.layer]
    ranges = measure_ranges(blocks, network.vit.config.num_attention_heads, inputs)
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: value.half() for name, value in ranges.items()}, out / f"{spec.revision}.safetensors")


if __name__ == "__main__":
    cyclopts.run(main)
