"""The miner's inputs and outputs. Boxes are xyxy, as fractions of the image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kindof.data import Sample
from kindof.networks import Targets


@dataclass(frozen=True, eq=False)
class MiningImage:
    """One training image, with the `targets` of its labels."""

    sample: Sample
    digest: str
    targets: Targets
    load_inputs: Callable[[], Tensor]  # returns the network's input, a batch of one

    @property
    def scale(self) -> Tensor:
        """[4], the factors from normalized box coordinates to pixels."""
        return torch.tensor([self.sample.width, self.sample.height] * 2, dtype=torch.float32)


class MinedBoxes(NamedTuple):
    """N boxes in image order, each image's known boxes first. All columns are [N], except `boxes` [N, 4].

    The last four columns are NaN if the autoencoder was not run.
    """

    image_index: Tensor
    boxes: Tensor
    known: Tensor
    confidence: Tensor  # from the proposal source
    error: Tensor  # the fraction of proposals with a lower reconstruction error
    knownness: Tensor
    tail: Tensor
    alignment: Tensor

    def select_rows(self, index: Tensor) -> Self:
        return type(self)(*(column[index] for column in self))

    def concatenate(self, other: Self, image_offset: int) -> Self:
        """Return these rows and then those of `other`, with `image_offset` added to its image indices."""
        shifted = other._replace(image_index=other.image_index + image_offset)
        return type(self)(*map(torch.cat, zip(self, shifted, strict=True)))

    def split_by_image(self, image_count: int) -> list[Tensor]:
        """Return the row indices of each image."""
        row_counts = torch.bincount(self.image_index, minlength=image_count).tolist()
        return list(torch.arange(len(self.image_index)).split(row_counts))
