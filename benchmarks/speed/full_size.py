"""Check that the papers' recipes run at full size: a few training steps, then save, load and predict.

    python -m benchmarks.speed.full_size DATA --out DIR [--recipes A,B] [--backbone ID] [--steps N]

Only the backbone's weights, the batch size (2) and the step count differ from the recipes.
"""

import time
from dataclasses import replace
from pathlib import Path

import cyclopts

import kindof
from kindof.data import DataSource, InMemoryDataset


def main(
    data: Path,
    *,
    out: Path,
    recipes: str = "taro,prob,tapm",
    backbone: str = "timm/resnet50.a1_in1k",
    steps: int = 3,
) -> None:
    source = DataSource(data)
    dataset = source.read_split(source.get_training_split())
    one_batch = InMemoryDataset(replace(dataset, samples=dataset.samples[:2]))
    for name in recipes.split(","):
        recipe = kindof.Recipe.load(name).changed(batch=2, schedule={"per_pass": 1})
        start = time.process_time()
        model = kindof.train(one_batch, out / name, recipe=recipe, backbone=backbone, epochs=steps)
        detections = kindof.Detector.load(model).predict(dataset.samples[2].path, threshold=0)
        seconds = time.process_time() - start
        megabytes = sum(path.stat().st_size for path in model.folder.glob("model.*")) / 1e6
        print(f"{name}: {len(detections)} boxes from {megabytes:.0f} MB, in {seconds:.0f} s")


if __name__ == "__main__":
    cyclopts.run(main)
