"""The time of `train` with an empty cache, relative to one fp32 PyTorch pass of the backbone over the images.

python -m benchmarks.speed.training DATA [--pass-only]
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import torch
from transformers import AutoModel

from kindof.data import DataSource
from kindof.networks.backbones.features import normalize_pixels
from kindof.portable.image_io import read_image, resize_image

TIMED_IMAGE_COUNT = 24
SIZE = 336  # gives the stock DINOv2 as many tokens as the default model has


@torch.inference_mode()
def time_backbone_pass(data: Path) -> float:
    """Return the seconds for the training split, extrapolated from a sample of images."""
    source = DataSource(data)
    samples = source.read_split(source.get_training_split()).samples
    backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    images = [resize_image(read_image(sample.path), SIZE, SIZE) for sample in samples[:TIMED_IMAGE_COUNT]]
    batches = [normalize_pixels(torch.from_numpy(image)[None]) for image in images]
    backbone(batches[0])
    start = time.perf_counter()
    for batch in batches:
        backbone(batch)
    return (time.perf_counter() - start) / len(batches) * len(samples)


def main(data: Path, *, pass_only: bool = False) -> None:
    pass_seconds = time_backbone_pass(data)
    print(f"backbone pass: {pass_seconds:.0f} s")
    if pass_only:
        return
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["train", str(data), "--out", f"{directory}/model", "--device", "cpu"]
        environment = os.environ | {"KINDOF_CACHE": f"{directory}/cache"}
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "kindof", *arguments], env=environment, check=True)
        seconds = time.perf_counter() - start
    max_rss = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    gigabytes = max_rss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"training: {seconds:.0f} s, {seconds / pass_seconds:.2f} passes, peak memory {gigabytes:.1f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
