"""The input source through which the training stages read a backbone that is in memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.system.concurrency import map_threaded
from kindof.training.inputs import InputSource, View

_THREAD_COUNT = 8


class BackboneSource(InputSource):
    """Computes features with the current weights of `backbone`, and caches nothing."""

    def __init__(self, backbone: TunedVit, size: int, device: torch.device) -> None:
        super().__init__(size, device, None)
        self._backbone = backbone

    @torch.no_grad()
    def load(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        images = map_threaded(lambda view: view.render(self.size), views, min(len(views), _THREAD_COUNT))
        return self._backbone(torch.from_numpy(np.stack(list(images))).to(self.device)).to(dtype)

    @torch.no_grad()
    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        return self._backbone(torch.from_numpy(pixels)[None].to(self.device))
