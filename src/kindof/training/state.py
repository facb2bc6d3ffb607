"""The `Stage` interface, and the state that stages read and write."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from kindof.config import ModelSpec
from kindof.mining import MinedBoxes, Miner
from kindof.model.feature_memory import FeatureMemory
from kindof.model.module import Model
from kindof.networks import Targets
from kindof.system import distributed
from kindof.system.progress import track_progress
from kindof.taxonomy import normalize_name
from kindof.training.inputs import (
    Example,
    FeatureCache,
    ImageLoader,
    InputSource,
    QueryBank,
    TrainingData,
    View,
    build_image_targets,
    build_mining_images,
)
from kindof.training.trainer import Trainer

T = TypeVar("T")
R = TypeVar("R")

DISMISS_LABEL = "dismiss"
"""The label of objects that the model must not report."""


def map_with_progress(function: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
    """Yield `function(item)` in order, dividing `items` among the processes and reporting progress."""
    return track_progress(distributed.map_distributed(function, items), description, len(items))


class PreviousModel(NamedTuple):
    """The model that `learn` extends, which is also the teacher in distillation."""

    model: Model
    spec: ModelSpec
    node_sources: Tensor  # [N], each node's index in this model's head, or -1 for a new node
    memory: FeatureMemory | None


class TrainingState:
    """The inputs of one run, and the results that its stages pass on. `spec` does not change."""

    def __init__(
        self,
        model: Model,
        spec: ModelSpec,
        data: TrainingData,
        trainer: Trainer,
        cache_gb: float = 20,
        previous: PreviousModel | None = None,
        replay_data: TrainingData | None = None,
        show_mined: Path | None = None,
    ) -> None:
        self.model = model
        self.spec = spec
        self.recipe = spec.recipe
        self.trainer = trainer
        self.previous = previous
        self.replay_data = replay_data
        self.show_mined = show_mined
        self.labels = [*spec.classes, DISMISS_LABEL] if spec.dismisses else spec.classes
        self._cache_gb = cache_gb
        self.image_loader = ImageLoader(
            spec.preprocessing, trainer.device, self.recipe.augmentation, self.recipe.inputs
        )
        self.select_inputs(self.image_loader, data)

        self.views: list[View] = []  # the training views of the cached stages
        self.mined_boxes: MinedBoxes | None = None
        self.query_bank: QueryBank | None = None
        self.memory: FeatureMemory | None = None
        self.exemplar_digests = spec.exemplars
        self.calibrated_spec = spec

    def select_inputs(self, source: InputSource, data: TrainingData) -> None:
        """Make later stages read `data` from `source`. This resets `targets` to the labelled boxes."""
        self.inputs = source
        self.data = data
        self.targets = {example: build_image_targets(example, self.labels) for example in data.all_examples}
        self._miner: Miner | None = None

    @cached_property
    def feature_cache(self) -> FeatureCache:
        """The source of frozen backbone features. The first access loads the backbone."""
        size = self.spec.preprocessing.size
        return FeatureCache(
            self.spec.backbone, size, str(self.trainer.device), self._cache_gb, self.recipe.inputs
        )

    @property
    def miner(self) -> Miner:
        """The miner for the selected inputs."""
        if self._miner is None:
            dtype = self.trainer.dtype
            images = build_mining_images(self.spec, self.data.training_examples, self.inputs, dtype)
            exemplars = build_mining_images(self.spec, self._select_prototype_examples(), self.inputs, dtype)
            input_key = self.inputs.cache_identity
            self._miner = Miner(self.model.network, self.spec, images, input_key, dtype, exemplars)
        return self._miner

    def _select_prototype_examples(self) -> list[Example]:
        """Return replay images of each class that `data` does not label, the stored exemplars first."""
        if not (self.replay_data and self.recipe.mining.needs_autoencoder):
            return []
        labelled_keys = {key for example in self.data.training_examples for key in example.labelled_keys}
        digests = set(self.spec.exemplars)
        max_count = 2 * self.recipe.incremental.exemplars_per_extreme
        image_counts = Counter[str]()
        selected = []
        for example in sorted(self.replay_data.training_examples, key=lambda e: e.digest not in digests):
            keys = example.labelled_keys.intersection(map(normalize_name, example.sample.labels))
            if any(image_counts[key] < max_count for key in keys - labelled_keys):
                selected.append(example)
                image_counts.update(keys)
        return selected

    @property
    def is_pretrained(self) -> bool:
        """Whether the network was initialized from a trained model."""
        return bool(self.spec.origin or self.spec.lessons)

    def load_batch(self, views: Sequence[View], with_colors: bool = True) -> tuple[Tensor, list[Targets]]:
        """Return the inputs and the targets of `views` on the device. The refiner needs `with_colors`."""
        load_inputs = self.inputs.load if with_colors else self.inputs.load_without_colors
        return load_inputs(views, self.trainer.dtype), self.inputs.load_targets(views, self.targets)


class Stage(ABC):
    """One step of a pipeline. A resumed run calls every stage again, and the trainer skips finished steps."""

    id: str
    """Seeds the stage and keys its checkpoint entries and logs, so changing it changes the weights."""

    def set_up(self, state: TrainingState) -> None:  # noqa: B027
        """Acquire the stage's resources. This runs before any file is written, so a failure leaves none."""

    @abstractmethod
    def run(self, state: TrainingState) -> None:
        """Run the stage, updating `state`."""
