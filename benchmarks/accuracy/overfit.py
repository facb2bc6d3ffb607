"""Check that the papers' recipes converge: train a small version of each on a few images and score on them.

    python -m benchmarks.accuracy.overfit DATA --out DIR [--recipes A,B] [--images N] [--epochs N]

The losses, optimizers, mining and post-processing are unchanged. The only augmentation is flipping.
"""

import time
from dataclasses import replace
from pathlib import Path

import cyclopts

import kindof
from kindof.data import DataSource, InMemoryDataset

COMMON_SETTINGS = {
    "backbone": "timm/resnet18.a1_in1k",
    "size": 192,
    "batch": 4,
    "augmentation": {"crop": 0, "smallest": 1},
    "schedule": {"per_pass": 4},
}
DETR = {"detr": {"width": 128, "encoder_layers": 1, "decoder_layers": 3, "feed_forward": 256}, "queries": 50}
RCNN = {"rcnn": {"pyramid_width": 64, "width": 256, "regions": 128}, "queries": 300}
NETWORK_SETTINGS = {"taro": DETR, "prob": DETR, "tapm": RCNN}


def main(
    data: Path, *, out: Path, recipes: str = "taro,prob,tapm", images: int = 8, epochs: int = 300
) -> None:
    source = DataSource(data)
    dataset = source.read_split(source.get_training_split())
    samples = dataset.samples[:images]
    subset = InMemoryDataset(replace(dataset, samples=samples))
    box_count = sum(len(sample.boxes) for sample in samples)
    for name in recipes.split(","):
        recipe = kindof.Recipe.load(name).changed(**COMMON_SETTINGS, **NETWORK_SETTINGS.get(name, DETR))
        start = time.process_time()
        model = kindof.train(subset, out / name, recipe=recipe, epochs=epochs, resume=True)
        minutes = (time.process_time() - start) / 60
        mean_ap = kindof.evaluate(subset, model=model, split=dataset.split).metrics.map
        print(f"{name}: mAP {mean_ap:.1f} on {box_count} boxes after {minutes:.1f} CPU minutes", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
