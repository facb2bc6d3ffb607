"""The input source for a model that contains its backbone: decoded and augmented images."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kindof.config import Preprocessing
from kindof.config.inputs import AugmentationConfig, InputsConfig
from kindof.networks import Targets
from kindof.portable.image_io import resize_image
from kindof.system.concurrency import map_threaded, prefetch
from kindof.training.inputs.source import Batch, InputSource, SampleIndex, Shard, TargetMap
from kindof.training.inputs.transforms import augment_image
from kindof.training.inputs.views import View

_THREAD_COUNT = 4  # Pillow releases the GIL while it decodes and resizes
_AugmentedSample = tuple[Tensor, Targets, int]


class ImageLoader(InputSource):
    def __init__(
        self,
        preprocessing: Preprocessing,
        device: str | torch.device,
        augmentation: AugmentationConfig | None = None,
        config: InputsConfig | None = None,
    ) -> None:
        super().__init__(preprocessing.size, device, config)
        self.cache_identity = preprocessing
        self._preprocessing = preprocessing
        self._augmentation = augmentation or AugmentationConfig()

    def load(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        """Return the uint8 pixels [1, H, W, 3] of `views`, which must be one whole-image view."""
        ((tile,),) = (view.tiles for view in views)
        image = tile.example.load_image()
        return self.encode_pixels(resize_image(image, *self._preprocessing.compute_input_size(*image.size)))

    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(pixels)[None].to(self.device)

    def iterate_batches(
        self, views: Sequence[View], targets: TargetMap, shards: Iterable[Shard], dtype: torch.dtype
    ) -> Iterator[Batch]:
        def load_sample(item: SampleIndex) -> _AugmentedSample:
            ((example, _),) = views[item.index].tiles
            image = example.load_image()
            config = self._augmentation
            return *augment_image(image, targets[example], config, self._preprocessing, item.seed), item.seed

        # The loader has its own generator, so that iterating it does not advance the global one.
        dataset = _ThreadedDataset(load_sample)
        loader = DataLoader(dataset, batch_sampler=shards, collate_fn=list, generator=torch.Generator())
        for samples in prefetch(samples for samples in loader):
            images, image_targets, seeds = zip(*samples, strict=True)
            inputs = [image.to(self.device) for image in images]
            yield Batch(inputs, [target.to(self.device) for target in image_targets], list(seeds))


class _ThreadedDataset(Dataset[_AugmentedSample]):
    """Loads a batch in threads: worker processes would inherit the run's locks and rewrite error messages."""

    def __init__(self, load_sample: Callable[[SampleIndex], _AugmentedSample]) -> None:
        self._load_sample = load_sample

    def __getitems__(self, items: Shard) -> list[_AugmentedSample]:
        return list(map_threaded(self._load_sample, items, _THREAD_COUNT))
