"""Stages that select the input source of the later stages."""

from dataclasses import dataclass

from kindof.training.inputs import TrainingData, View, plan_views
from kindof.training.state import Stage, TrainingState


@dataclass
class CacheFeatures(Stage):
    """Plan the views of `data` (by default the state's), and cache their backbone features."""

    data: TrainingData | None = None
    id = "features"

    def set_up(self, state: TrainingState) -> None:
        state.select_inputs(state.feature_cache, self.data or state.data)

    def run(self, state: TrainingState) -> None:
        recipe = state.recipe
        state.views = [
            view
            for examples in state.data.training
            for view in plan_views(examples, recipe.mosaics, recipe.seed, recipe.inputs)
        ]
        state.inputs.prepare(state.views + [View.from_example(example) for example in state.data.validation])


class UseImages(Stage):
    """Switch from cached features to augmented images."""

    id = "images"

    def run(self, state: TrainingState) -> None:
        if state.inputs is not state.image_loader:
            state.select_inputs(state.image_loader, state.data)
