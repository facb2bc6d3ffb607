"""The training cost of TARO's head with LVIS's 1,203 classes, relative to flat heads and by taxonomy depth.

    python -m benchmarks.speed.many_classes CATEGORIES [--rounds N]

CATEGORIES is LVIS's category list, as JSON. A step is the head, the matching and all losses, forward and
backward, for six decoder layers of 100 queries and 8 images of 12 objects. The heads are interleaved.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import cyclopts
import torch
from torch import Tensor

from kindof import Recipe, build_taxonomy
from kindof.heads import FlatHead, Head, Layout, ProbHead, TaroHead
from kindof.heads.calibrator import Calibrator
from kindof.model.module import Model
from kindof.networks import Counts, Queries, Targets
from kindof.networks.papers.deformable_detr import DeformableDetrNetwork

IMAGE_COUNT = 8
OBJECT_COUNT = 12
QUERY_COUNT = 100
LAYER_COUNT = 6
WIDTH = 256


def make_random_boxes(*shape: int) -> Tensor:
    return torch.rand(*shape, 2, 2).sort(dim=-2).values.flatten(-2)


class StubNetwork(DeformableDetrNetwork):
    """Deformable DETR's matching and box losses, with random outputs instead of its layers."""

    def __init__(self, recipe: Recipe) -> None:
        torch.nn.Module.__init__(self)
        self.config = recipe.detr
        self.boxes = make_random_boxes(LAYER_COUNT, IMAGE_COUNT, QUERY_COUNT)
        self.embeddings = torch.randn(LAYER_COUNT, IMAGE_COUNT, QUERY_COUNT, WIDTH)

    def forward(self, _: Tensor) -> Queries:
        layers = [
            Queries(
                boxes=boxes.requires_grad_(),
                region_embedding=embeddings.requires_grad_(),
                image_embedding=torch.empty(IMAGE_COUNT, QUERY_COUNT, 0),
                scores={},
                valid=torch.ones(IMAGE_COUNT, QUERY_COUNT, dtype=torch.bool),
            )
            for boxes, embeddings in zip(self.boxes, self.embeddings, strict=True)
        ]
        return replace(layers[-1], auxiliary=tuple(layers[:-1]))


def time_step(model: Model, targets: Sequence[Targets]) -> float:
    start = time.process_time()
    counts = Counts(IMAGE_COUNT * OBJECT_COUNT, IMAGE_COUNT, IMAGE_COUNT)
    losses = model.compute_losses([torch.empty(1)] * IMAGE_COUNT, targets, counts)
    torch.stack(list(losses.values())).sum().backward()
    model.zero_grad()
    return time.process_time() - start


def make_targets(class_count: int) -> Targets:
    classes = torch.randint(class_count, (OBJECT_COUNT,))
    ones = torch.ones(OBJECT_COUNT)
    is_labelled = torch.ones(class_count, dtype=torch.bool)
    return Targets(
        make_random_boxes(OBJECT_COUNT), classes, ones > 0, ones, make_random_boxes(0), is_labelled
    )


def main(categories: Path, *, rounds: int = 40) -> None:
    senses = {category["name"]: [category["synset"]] for category in json.loads(categories.read_bytes())}
    names = list(senses)
    recipe = Recipe.load("taro")
    layout = Layout(WIDTH, 0, len(names), [-1] * len(names))
    heads: dict[str, Head] = {
        "flat, softmax": FlatHead(layout, recipe),
        "flat, sigmoids (PROB)": ProbHead(layout, recipe),
    }
    for depth in (3, 5):
        parents = build_taxonomy(names, depth=depth, senses=senses).get_parent_indices(names)
        title = f"TARO, depth {depth}, {len(parents) - len(names)} groups"
        heads[title] = TaroHead(layout._replace(parents=parents), recipe)
    targets = [make_targets(len(names)) for _ in range(IMAGE_COUNT)]
    network = StubNetwork(recipe)
    calibrator = Calibrator((), [0.0] * len(names), recipe.calibrator)
    models = [Model(network, head, calibrator, uses_calibrator=False) for head in heads.values()]
    _warm_up, *timings = [[time_step(model, targets) for model in models] for _ in range(rounds + 1)]
    for index, title in enumerate(heads):
        milliseconds = median(1000 * row[index] for row in timings)
        ratio = median(row[index] / row[0] for row in timings)
        print(f"{title}: {milliseconds:.0f} ms, {ratio:.2f} times the first")
    print(f"depth 5 relative to depth 3: {median(row[-1] / row[-2] for row in timings) - 1:+.1%}")


if __name__ == "__main__":
    cyclopts.run(main)
