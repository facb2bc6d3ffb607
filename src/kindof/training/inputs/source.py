"""The interface through which training stages and the miner read network inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kindof.config import ModelSpec
from kindof.config.inputs import InputsConfig
from kindof.mining import MiningImage
from kindof.networks import Targets
from kindof.training.inputs.splits import Example
from kindof.training.inputs.views import View, build_image_targets


class SampleIndex(NamedTuple):
    """One item of a batch, with a seed that is independent of the process that loads it."""

    index: int  # type: ignore[assignment]  # shadows tuple.index
    seed: int


Shard = list[SampleIndex]  # one process's part of a batch
TargetMap = Mapping[Example, Targets]


class Batch(NamedTuple):
    """One process's shard of a training batch, on the source's device."""

    inputs: Tensor | list[Tensor]  # features [B, 1 + T, C], or B uint8 images [H, W, 3]
    targets: list[Targets]
    seeds: list[int]


class InputSource(ABC):
    """Loads views as network inputs of `size` pixels on `device`."""

    cache_identity: object  # everything but the view that determines an input, for use in cache keys

    def __init__(self, size: int, device: str | torch.device, config: InputsConfig | None) -> None:
        self.size = size
        self.device = torch.device(device)
        self.config = config or InputsConfig()

    def prepare(self, views: Sequence[View]) -> None:  # noqa: B027
        """Precompute inputs for `views`, which will be loaded repeatedly. The default does nothing."""

    @abstractmethod
    def load(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        """Return the inputs of `views` without random augmentation. `dtype` applies to features only."""

    def load_without_colors(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        """As `load`, but the color channels of features, which only the refiner reads, may be zero."""
        return self.load(views, dtype)

    @abstractmethod
    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        """Convert `pixels` [H, W, 3] to an input batch of one image."""

    def load_targets(self, views: Sequence[View], targets: TargetMap) -> list[Targets]:
        """Return the targets of `views`, given the whole-image `targets` of their examples."""
        return [view.transform_targets(targets, self.size, self.config).to(self.device) for view in views]

    def iterate_batches(
        self, views: Sequence[View], targets: TargetMap, shards: Iterable[Shard], dtype: torch.dtype
    ) -> Iterator[Batch]:
        """Yield one training batch for each of `shards`, whose items index `views`."""
        for shard in shards:
            selected = [views[item.index] for item in shard]
            seeds = [item.seed for item in shard]
            yield Batch(self.load(selected, dtype), self.load_targets(selected, targets), seeds)


def build_mining_images(
    spec: ModelSpec, examples: Sequence[Example], source: InputSource, dtype: torch.dtype
) -> list[MiningImage]:
    images = []
    for example in examples:
        targets = build_image_targets(example, spec.classes)
        load_inputs = partial(source.load, [View.from_example(example)], dtype)
        images.append(MiningImage(example.sample, example.digest, targets, load_inputs))
    return images
