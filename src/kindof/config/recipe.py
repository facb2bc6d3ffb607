"""The recipe: the network, head, miner and schedule that produce a model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from kindof.config import sections, training as stages
from kindof.config.architectures import ARCHITECTURES, BUILTIN_HEADS, Architecture, HeadTraits
from kindof.config.base import StrictModel, merge_settings
from kindof.config.decoders import DenseDecoderConfig, RefinerConfig
from kindof.config.inputs import AugmentationConfig, InputsConfig
from kindof.config.mining import MiningConfig
from kindof.config.pretraining import PretrainingConfig
from kindof.config.transformer import TransformerConfig
from kindof.errors import KindofError, translate_read_errors
from kindof.system.filesystem import PathLike
from kindof.system.parsing import read_yaml

RecipeName = Literal["default", "strict", "transformer", "unfrozen", "taro", "prob", "tapm"]

_DEFAULT_NAME: RecipeName = "transformer"  # the recipe of the shipped models
_RECIPES_DIRECTORY = Path(__file__).parent / "recipes"
_BENCHMARKS = ("m-owodb", "s-owodb", "lvis")
_MIN_AUTOMATIC_EPOCHS = {"epochs": 4, "head_epochs": 2}
_MIN_DECODER_QUERIES = 64
_LOSS_WEIGHTS = {
    **{"giou": 2.0, "relative_l1": 1.0, "iou": 2.0, "foreground": 1.5, "thing": 1.5, "l1": 5.0},
    **{"anchor_objectness": 1.0, "anchor_deltas": 1.0, "deltas": 1.0, "centerness": 1.0},
    **{"class": 2.0, "objectness": 2.0, "open_set": 1.0, "distance": 8e-4},
    **{"old_boxes": 4.0, "old_classes": 2.0, "old_objectness": 10.0},
    **{"candidate_score": 1.5, "candidate_box": 1.5, "query_score": 1.0, "query_box": 1.0},
    **{"query_iou": 0.5, "query_drift": 0.3, "detection": 1.5, "class_path": 0.5, "rejection": 0.5},
}
_EpochCount = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == "auto" else value)]


class Recipe(StrictModel):
    """All training settings. `docs/reference/recipes.md` describes the keys."""

    name: RecipeName = "strict"  # the shipped recipe that supplies the keys which a file omits
    network: str = "dino"  # a key of `ARCHITECTURES`
    head: str = "taro"  # a key of `BUILTIN_HEADS`, or `module:Class`
    backbone: str = "facebook/dinov2-small"
    size: PositiveInt = 448
    seed: NonNegativeInt = 0
    batch: PositiveInt = 8  # over all devices
    precision: Literal["mixed", "fp32"] = "mixed"
    queries: Annotated[int, Field(ge=8, le=2000)] = 300
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.25  # the dense decoder drops an image's appearance
    # For each grid size, how many times every image appears in a mosaic of that size.
    mosaics: dict[Annotated[int, Field(ge=2, le=8)], PositiveInt] = {2: 1, 3: 1, 4: 2, 6: 4}
    hidden: PositiveInt = 384  # width of the head's first layer
    epochs: _EpochCount = None  # of the box decoder; None or `auto` is left to `resolve_epochs`
    refiner_epochs: PositiveInt = 4  # the refiner is trained only from scratch
    head_epochs: _EpochCount = None
    learning_rate: PositiveFloat = 4e-3
    head_learning_rate: PositiveFloat = 7e-4
    weight_decay: float = 0.1
    rarity_power: NonNegativeFloat = 0.5  # a class's queries have weight count ** -rarity_power
    plenty: NonNegativeInt = 0  # a class with fewer boxes is scored as a few-shot class
    loss_weights: dict[str, NonNegativeFloat] = _LOSS_WEIGHTS
    mining: MiningConfig = MiningConfig()
    taro: sections.TaroConfig = sections.TaroConfig()
    prob: sections.ProbConfig = sections.ProbConfig()
    flat: sections.FlatConfig = sections.FlatConfig()
    detr: sections.DetrConfig = sections.DetrConfig()
    rcnn: sections.RcnnConfig = sections.RcnnConfig()
    selection: sections.SelectionConfig = sections.SelectionConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    schedule: stages.Schedule | None = None
    transformer: TransformerConfig = TransformerConfig()
    dense: DenseDecoderConfig = DenseDecoderConfig()
    refiner: RefinerConfig = RefinerConfig()
    head_options: sections.HeadConfig = sections.HeadConfig()
    calibrator: sections.CalibratorConfig = sections.CalibratorConfig()
    inputs: InputsConfig = InputsConfig()
    training: stages.CachedTrainingConfig = stages.CachedTrainingConfig()
    optimizer: stages.OptimizerConfig = stages.OptimizerConfig()
    incremental: stages.IncrementalConfig = stages.IncrementalConfig()
    calibration: stages.CalibrationConfig = stages.CalibrationConfig()
    pretraining: PretrainingConfig = PretrainingConfig()
    # While the name `default` can still mean either recipe: the same overrides, applied to `strict`.
    _strict_variant: "Recipe | None" = PrivateAttr(None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.network]

    @property
    def head_traits(self) -> HeadTraits:
        return BUILTIN_HEADS.get(self.head, HeadTraits(self.head))

    @property
    def has_frozen_features(self) -> bool:
        """Whether training leaves the backbone unchanged, so that it is cached and compiled separately."""
        return self.schedule is None

    @property
    def has_custom_head(self) -> bool:
        return self.head not in BUILTIN_HEADS

    @property
    def has_feature_memory(self) -> bool:
        """Whether the model stores exemplar embeddings, so that `learn` needs no old images."""
        return self.has_frozen_features and self.head_traits.supports_feature_memory

    @property
    def is_compilable(self) -> bool:
        """Whether the model can run in OpenVINO and as CUDA graphs."""
        return self.has_frozen_features and self.head_traits.is_traceable

    @property
    def is_exportable(self) -> bool:
        """Whether the model can be exported to ONNX, which traces the same graph as compiling."""
        return self.is_compilable

    @property
    def has_box_decoder(self) -> bool:
        """Whether the network can train on cached features and propose its own boxes for mining."""
        return self.architecture.has_box_decoder

    @property
    def has_query_decoder(self) -> bool:
        """Whether the network and the head train jointly, on a backbone that the model's directory holds."""
        return self.architecture.has_query_decoder

    @property
    def pretrains_with_teachers(self) -> bool:
        """Whether `pretrain` runs SAM or SigLIP."""
        proposals = self.pretraining.proposals if self.has_query_decoder else "none"
        return proposals == "sam" or (proposals == "detector" and bool(self.mining.teachers.siglip))

    @property
    def has_refiner(self) -> bool:
        return self.architecture.has_refiner

    @property
    def uses_calibrator(self) -> bool:
        """Whether final scores come from the calibrator. Otherwise they come from `Head.rank`."""
        return "calibrator" in self.architecture.recipe_keys

    @property
    def has_backbone_embeddings(self) -> bool:
        """Whether query embeddings are pooled DINOv2 features, which `discover` can cluster."""
        return self.architecture.has_box_decoder

    @property
    def has_learned_queries(self) -> bool:
        """Whether each query index has its own parameters, as in DETR."""
        return self.architecture.has_learned_queries

    @property
    def box_epoch_count(self) -> int:
        return self.epochs or _MIN_AUTOMATIC_EPOCHS["epochs"]

    @property
    def head_epoch_count(self) -> int:
        return self.head_epochs or _MIN_AUTOMATIC_EPOCHS["head_epochs"]

    def get_loss_weight(self, name: str) -> float:
        """Return the weight of the loss `name`. A custom head's own loss defaults to 1."""
        return self.loss_weights.get(name, _LOSS_WEIGHTS.get(name, 1))

    def find_start_conflict(self, source: "Recipe") -> str | None:
        """Return why a model trained with `source` cannot initialize this recipe, or None if it can."""
        for key in ("network", *self.architecture.shape_keys):
            get_value = attrgetter(key)
            if get_value(source) != get_value(self):
                return f"has {key}={get_value(source)!r}, but the recipe has {key}={get_value(self)!r}"
        if source.has_box_decoder and not source.has_frozen_features:
            return "has a fine-tuned backbone, but the recipe starts from the pretrained backbone's features"
        return None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.network not in ARCHITECTURES:
            raise ValueError(f"network: give one of {', '.join(ARCHITECTURES)}, not {self.network!r}")
        if self.has_custom_head and not re.fullmatch(r"[\w.]+:[\w.]+", self.head):
            raise ValueError(f"head: give {', '.join(BUILTIN_HEADS)} or module:Class, not {self.head!r}")
        unknown_losses = self.loss_weights.keys() - _LOSS_WEIGHTS.keys()
        if unknown_losses and not self.has_custom_head:
            raise ValueError(f"no loss '{min(unknown_losses)}'; the losses are {', '.join(_LOSS_WEIGHTS)}")
        if self.has_box_decoder and self.queries < _MIN_DECODER_QUERIES:
            raise ValueError(f"queries: {self.network} needs at least {_MIN_DECODER_QUERIES}")
        if self.has_query_decoder and not self.has_feature_memory:
            raise ValueError(f"{self.network} needs the taro head and no schedule; set `name` to strict")
        if not self.has_box_decoder and self.has_frozen_features:
            raise ValueError(f"{self.network} needs a schedule; set `name` to taro, prob or tapm")
        if not self.has_box_decoder and self.mining.proposals == "detector":
            raise ValueError(f"mining.proposals=detector needs a box decoder, which {self.network} lacks")
        if self.mining.self_training and not self.architecture.has_oln_scores:
            raise ValueError(f"mining.self_training needs OLN scores, which {self.network} lacks")
        return self

    def _find_unused_key(self, base: "Recipe") -> str | None:
        """Return the first key that differs from `base` although only another network or head reads it."""
        keys = {key for architecture in ARCHITECTURES.values() for key in architecture.recipe_keys}
        keys -= set(self.architecture.recipe_keys)
        if not self.has_custom_head:
            keys |= (BUILTIN_HEADS.keys() & type(self).model_fields.keys()) - {self.head}
        if self.uses_calibrator:
            keys.add("flat")  # only `FlatHead.rank` reads it
        if self.has_frozen_features:
            keys.add("augmentation")
        if self.has_query_decoder:
            keys |= {"taro.objectness", "taro.relabel"}
        return min((key for key in keys if attrgetter(key)(self) != attrgetter(key)(base)), default=None)

    def _suits_shipped_models(self) -> bool:
        shipped = self.load(_DEFAULT_NAME)
        conflict = self.find_start_conflict(shipped) or self._find_unused_key(shipped)
        return not conflict and self.backbone == shipped.backbone

    @staticmethod
    def read_shipped_yaml(name: str) -> str:
        """Return the YAML text of the shipped recipe `name`, or raise `KindofError` if there is none."""
        if name not in get_args(RecipeName):
            raise KindofError(f"no recipe '{name}'; choose from {', '.join(get_args(RecipeName))}")
        name = _DEFAULT_NAME if name == "default" else name
        return (_RECIPES_DIRECTORY / f"{name}.yaml").read_text(encoding="utf-8")

    @classmethod
    def load(
        cls, recipe: "PathLike | Recipe", benchmark: str | None = None, default: RecipeName | None = None
    ) -> "Recipe":
        """Load a shipped recipe or a recipe file.

        Args:
            recipe: A shipped name, or a YAML file of overrides for the shipped recipe that its `name` key
                gives, or a `Recipe`.
            benchmark: Also apply the overrides under this key of the file's `benchmarks` section.
            default: The shipped recipe that the name `default` stands for. Without it, that is `transformer`,
                or `strict` with settings that the shipped models cannot be trained with.

        Raises:
            KindofError: The file is missing or invalid, or changes a key that its network and head ignore.
        """
        if isinstance(recipe, Recipe):
            if default is None or recipe._strict_variant is None:
                return recipe
            return recipe._strict_variant if default == "strict" else recipe._apply_overrides({})
        names = get_args(RecipeName)
        path = Path(recipe).expanduser()
        if recipe not in names and not path.is_file():
            raise KindofError(f"no recipe '{recipe}'; give {', '.join(names)} or a YAML file")
        with translate_read_errors(recipe):
            overrides = {"name": recipe} if recipe in names else _read_settings(path, benchmark)
            name = overrides.get("name", "default")
            if name not in names:
                raise ValueError(f"name: give the base recipe, one of {', '.join(names)}, not {name!r}")
            if base_name := default if name == "default" else name:
                return cls._build_recipe(str(base_name), overrides, benchmark)
            variants = {}
            for variant_name in (_DEFAULT_NAME, "strict"):
                with suppress(ValueError):
                    variants[variant_name] = cls._build_recipe(variant_name, overrides, benchmark)
            transformer = variants.get(_DEFAULT_NAME)
            if transformer and ("strict" not in variants or transformer._suits_shipped_models()):
                transformer._strict_variant = variants.get("strict")
                return transformer
            return cls._build_recipe("strict", overrides, benchmark)

    @classmethod
    def _build_recipe(cls, name: str, overrides: dict[str, Any], benchmark: str | None) -> "Recipe":
        base = cls()._apply_overrides(_read_settings(_RECIPES_DIRECTORY / f"{name}.yaml", benchmark))
        loaded = base._apply_overrides(overrides | {"name": base.name})
        if key := loaded._find_unused_key(base):
            raise ValueError(f"{key} has no effect on {loaded.network} with a {loaded.head} head")
        # Writing out a default epoch count leaves it automatic, so it still rises for a small data set.
        automatic = [key for key, count in _MIN_AUTOMATIC_EPOCHS.items() if getattr(loaded, key) == count]
        return loaded.model_copy(update={key: getattr(base, key) for key in automatic})

    def changed(self, **settings: Any) -> "Recipe":
        """Return a copy with `settings` applied.

        Args:
            settings: Recipe keys. A section's dict is merged into that section, and None is ignored.

        Raises:
            KindofError: A key or a value is invalid.
        """
        overrides = {key: value for key, value in settings.items() if value is not None}
        with translate_read_errors("bad option"):
            if self._strict_variant is None:
                return self._apply_overrides(overrides)
            strict = self._strict_variant._apply_overrides(overrides)
            if strict._find_unused_key(self._strict_variant):
                return self._apply_overrides(overrides)
        with suppress(ValueError):
            transformer = self._apply_overrides(overrides)
            if transformer._suits_shipped_models():
                transformer._strict_variant = strict
                return transformer
        return strict

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return pydantic's copy, with `update` also applied to the strict variant of `default`."""
        recipe = super().model_copy(update=update, deep=deep)
        recipe._strict_variant = self._strict_variant and self._strict_variant.model_copy(update=update)
        return recipe

    def _apply_overrides(self, overrides: dict[str, Any]) -> Self:
        return self.model_validate(merge_settings(self.model_dump(), overrides))

    def with_epochs(self, epochs: int | None, task_index: int = 0) -> "Recipe":
        """Return a copy that trains for `epochs`. In a schedule, only the task at `task_index` changes."""
        recipe = self.changed(epochs=epochs)
        if self.schedule is None or epochs is None:
            return recipe
        task_count = max(task_index + 2, len(self.schedule.tasks))  # the last task repeats, so keep it
        tasks = [self.schedule.get_task(index) for index in range(task_count)]
        tasks[task_index] = tasks[task_index].with_epochs(epochs)
        return recipe.model_copy(update={"schedule": self.schedule.model_copy(update={"tasks": tasks})})

    def resolve_epochs(self, min_epochs: int) -> Self:
        """Return a copy in which each automatic epoch count is an integer of at least `min_epochs`."""
        counts = {key: max(count, min_epochs) for key, count in _MIN_AUTOMATIC_EPOCHS.items()}
        return self.model_copy(update={key: getattr(self, key) or count for key, count in counts.items()})

    def is_resolved_from(self, requested: "Recipe") -> bool:
        """Return whether this recipe equals `requested`, apart from its automatic epoch counts."""
        excluded_keys = {
            "loss_weights",
            *(key for key in _MIN_AUTOMATIC_EPOCHS if not getattr(requested, key)),
        }
        has_same_weights = _LOSS_WEIGHTS | self.loss_weights == _LOSS_WEIGHTS | requested.loss_weights
        settings = self.model_dump(exclude=excluded_keys)
        return has_same_weights and settings == requested.model_dump(exclude=excluded_keys)


def _read_settings(path: Path, benchmark: str | None) -> dict[str, Any]:
    """Return the settings in a recipe file, with its overrides for `benchmark` applied."""
    settings = read_yaml(path) or {}
    if not isinstance(settings, dict):
        raise ValueError("a recipe must be a mapping of keys to values, such as `epochs: 8`")
    variants = settings.pop("benchmarks", {})
    is_valid = isinstance(variants, dict) and all(isinstance(value, dict) for value in variants.values())
    if not is_valid or variants.keys() - _BENCHMARKS:
        raise ValueError(f"benchmarks: give settings under any of {', '.join(_BENCHMARKS)}")
    return merge_settings(settings, variants.get(benchmark, {}))
