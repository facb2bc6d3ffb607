"""The post-processing settings, stored as `postprocess` in `model.json` and in an export's `labels.json`."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from .box_ops import Floats, box_area
from .labelling import LabellingConfig
from .ranking import RuleRanking, Strategy
from .semantics import SemanticConfig
from .settings import Count, Fraction, Settings


@dataclass(frozen=True, kw_only=True)
class TilingConfig(Settings):
    overlap: Annotated[float, 0, 0.9] = 0.25  # of adjacent tiles, as a fraction of the tile's side
    zoom_step: Annotated[int, 2, 16] = 3  # ratio of the tile counts of successive grids
    edge_margin: Fraction = 0.02  # of the tile's side: a box this close to an interior edge is truncated
    queries_per_tile: Count = 150  # top-scoring queries retained from each tile


@dataclass(frozen=True, kw_only=True)
class PostprocessConfig(Settings):
    ranking: Strategy = field(default_factory=RuleRanking)  # the strategy, with its settings
    labelling: LabellingConfig = field(default_factory=LabellingConfig)
    semantics: SemanticConfig = field(default_factory=SemanticConfig)
    tiling: TilingConfig = field(default_factory=TilingConfig)
    small_box_factor: Annotated[float, 1, 100] = 2.0  # multiplies the unknown threshold of a small box
    small_box_side: Fraction = 0.08  # of the image's side: the full factor applies up to this size
    normal_box_side: Fraction = 0.16  # of the image's side: no factor applies from this size

    def compute_small_box_factors(self, boxes: Floats) -> Floats:
        """Return the [N] multipliers of the unknown threshold for normalized xyxy `boxes` [N, 4]."""
        side_range = self.small_box_side, self.normal_box_side
        return np.interp(np.sqrt(box_area(boxes)), side_range, (self.small_box_factor, 1))
