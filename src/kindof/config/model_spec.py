"""The contents of `model.json`, and the names of a model's files."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from kindof.config.base import Probability, StrictModel
from kindof.config.discovery import DiscoveryConfig
from kindof.config.migration import delete_retired_keys, migrate_format_1
from kindof.config.mining import PROPOSAL_SOURCES
from kindof.config.recipe import Recipe
from kindof.config.tracking import TrackingConfig
from kindof.errors import KindofError, translate_read_errors
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.portable.ranking import JointRanking, PaperRanking
from kindof.system.filesystem import write_atomically
from kindof.taxonomy import Taxonomy, find_names, index_names

FORMAT_VERSION = 2
SPEC_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
SEEN_FILE = "seen.safetensors"
NAMER_FILE = "namer.safetensors"
MEMORY_FILE = "memory.safetensors"
BACKBONE_FILE = "backbone.safetensors"
GRAPHS_FILE = "graphs.zip"
RANGES_FILE = "ranges.safetensors"
OPTIONAL_FILES = (BACKBONE_FILE, GRAPHS_FILE, RANGES_FILE, NAMER_FILE, MEMORY_FILE)
MODEL_FILES = (SPEC_FILE, WEIGHTS_FILE, SEEN_FILE, *OPTIONAL_FILES)
CHECKPOINT_FILE = "checkpoint.pt"  # exists only while a run is unfinished
MIN_SIZE = 70
MAX_SIZE = 1400
RESNET_STRIDE = 32
_MAX_LONG_SIDE_RATIO = 1333 / 800  # COCO's standard limit, relative to the short side's target
_ParsedPostprocessConfig = Annotated[PostprocessConfig, BeforeValidator(PostprocessConfig.from_dict)]


def describe_damaged_file(path: Path) -> str:
    """Return the error message for the model file `path`, which cannot be read."""
    return f"{path} is {'damaged' if path.exists() else 'missing'}; copy or download the model again"


class ResNetShape(StrictModel):
    """The arguments of `transformers.ResNetConfig` that determine its layers."""

    embedding_size: PositiveInt
    hidden_sizes: list[PositiveInt]
    depths: list[PositiveInt]
    layer_type: Literal["basic", "bottleneck"]
    hidden_act: str
    downsample_in_first_stage: bool
    downsample_in_bottleneck: bool


class VitShape(StrictModel):
    """The shape of a ViT that `pretrain` has fine-tuned."""

    depth: Annotated[int, Field(ge=1, le=64)]
    head_count: PositiveInt
    grid_size: Annotated[int, Field(ge=1, le=128)]  # of its position embeddings


class BackboneSpec(StrictModel):
    """The backbone's config section, which identifies its exact weights."""

    id: str  # a Hugging Face id or an absolute path
    revision: str
    width: PositiveInt
    patch: PositiveInt
    # A `timm` architecture name or a `transformers` shape. None for DINOv2.
    resnet: Annotated[str, Field(pattern=r"^\w+$")] | ResNetShape | None = None
    # Set for a fine-tuned `id`. Its weights are the model's `BACKBONE_FILE`, whose digest is `revision`.
    vit: VitShape | None = None
    weights_path: Path | None = Field(default=None, exclude=True, repr=False)  # of that file; not stored
    int8_smoothing: Probability = 0.8  # SmoothQuant's alpha: at 1, all rounding error moves to the weights

    def round_size(self, size: int) -> int:
        """Round `size` to a multiple of the patch size in the valid range, or raise `KindofError`."""
        if not MIN_SIZE <= size <= MAX_SIZE:
            raise KindofError(f"--size must be from {MIN_SIZE} to {MAX_SIZE} pixels, not {size}")
        grid_size = max(round(size / self.patch), math.ceil(MIN_SIZE / self.patch))
        return min(grid_size, MAX_SIZE // self.patch) * self.patch


class Preprocessing(StrictModel):
    """How an image is resized for the network."""

    size: PositiveInt
    resize: Literal["stretch, bicubic", "short side, bicubic"] = "stretch, bicubic"

    @classmethod
    def for_backbone(cls, backbone: BackboneSpec, size: int) -> Self:
        """Return the preprocessing that `backbone` needs, with `size` rounded to its patch size."""
        size = backbone.round_size(size)
        return cls(size=size, resize="short side, bicubic") if backbone.resnet else cls(size=size)

    def compute_input_size(self, width: float, height: float, scale: float = 1) -> tuple[int, int]:
        """Return the input (width, height) for an image. A short-side resize multiplies `size` by `scale`."""
        if self.resize == "stretch, bicubic":
            return self.size, self.size
        factor = min(scale / min(width, height), _MAX_LONG_SIDE_RATIO / max(width, height))
        strides_per_pixel = self.size * factor / RESNET_STRIDE
        column_count = max(2, round(width * strides_per_pixel))
        row_count = max(2, round(height * strides_per_pixel))
        return RESNET_STRIDE * column_count, RESNET_STRIDE * row_count


class Thresholds(StrictModel):
    """Score thresholds. The defaults apply to a model with too few boxes to calibrate."""

    known: Probability = 0.4  # minimum score of a displayed known box
    unknown: Probability = 0.25  # minimum score of a displayed unknown box; a small box needs more
    leaf: Probability = 0.1  # class score below which a box with a low unknown score has no class
    sure_leaf: Probability = 0.3  # the same for a box with a high unknown score
    group: Probability = 0.6  # minimum score of a group that labels an unknown box


class DataSummary(StrictModel):
    """One data set that a model was trained on."""

    name: str
    format: str
    split: str
    images: int
    boxes: dict[str, int]


class Origin(StrictModel):
    """The model that initialized training."""

    name: str
    weights: str  # SHA-256 of the network weights that were loaded


class Supervision(StrictModel):
    """What has influenced a model's weights, which decides its benchmark track."""

    classes: list[str] = []  # those with labelled boxes
    teachers: bool = False  # whether a teacher or a proposal file gave boxes or embeddings

    def merge(self, other: "Supervision") -> "Supervision":
        classes = index_names([*self.classes, *other.classes]).values()
        return Supervision(classes=list(classes), teachers=self.teachers or other.teachers)


def _build_default_postprocess(fields: dict[str, Any]) -> PostprocessConfig:
    recipe = fields.get("recipe", Recipe())
    if recipe.has_query_decoder:
        return PostprocessConfig(ranking=JointRanking(), small_box_factor=1)
    if "selection" not in recipe.architecture.recipe_keys:
        return PostprocessConfig()
    return PostprocessConfig(ranking=PaperRanking(**recipe.selection.model_dump()))


class ModelSpec(StrictModel):
    """The contents of `model.json`. `docs/reference/model-format.md` describes the fields."""

    format_version: int = FORMAT_VERSION
    classes: Annotated[list[str], Field(min_length=1)]
    class_ids: dict[str, int | str]
    yolo_class_ids: dict[str, NonNegativeInt] = {}  # if trained on YOLO data; includes classes with no box
    groups: dict[str, list[str]]
    senses: dict[str, list[str]] = {}
    novelty: dict[str, Probability] = {}  # few-shot weights: 1 with no boxes, falling to 0 with enough
    dismisses: bool = False  # whether the head has an extra last node, for dismissed objects
    # The classes that semantics can overrule, each with the other nouns that its own boxes commonly get.
    look_alike_classes: dict[str, list[str]] = {}
    probe_labels: list[str] = []  # the classes, and `dismiss`, that `learn` fitted on a frozen head
    backbone: BackboneSpec
    preprocessing: Preprocessing
    thresholds: Thresholds = Thresholds()
    calibrated: bool = False
    recipe: Recipe = Recipe()
    origin: Origin | None = None
    ancestry: Supervision | None = None  # of `origin` and of `pretraining.detector`, and of their ancestors
    data: list[DataSummary] = []
    lessons: NonNegativeInt = 0  # number of `learn` runs
    exemplars: list[str] = []  # digests of the images to replay, if the backbone is fine-tuned
    validation: dict[str, float] = {}
    # The int8 ranges are measured on COCO-like images, and can cost accuracy on other domains.
    default_precision: Literal["int8", "bf16", "fp32"] = "bf16"
    postprocess: _ParsedPostprocessConfig = Field(default_factory=_build_default_postprocess)
    tracking: TrackingConfig = TrackingConfig()
    discovery: DiscoveryConfig = DiscoveryConfig()

    @property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy(self.groups, self.senses)

    @property
    def supervision(self) -> Supervision | None:
        """That of this model and its ancestors, or None if it has ancestors and no record of them."""
        recipe = self.recipe
        if self.ancestry is None and (self.origin or recipe.pretraining.detector):
            return None
        teachers = recipe.mining.proposals not in set(PROPOSAL_SOURCES) - {"sam"}
        teachers |= recipe.pretrains_with_teachers
        return Supervision(classes=self.classes, teachers=teachers).merge(self.ancestry or Supervision())

    @property
    def yolo_ids(self) -> dict[str, int]:
        """The id of each class in YOLO labels: that of the model's YOLO training data, or else its index."""
        return self.yolo_class_ids or {name: index for index, name in enumerate(self.classes)}

    @property
    def few_shot_weights(self) -> list[float]:
        """The `novelty` of each class, in the order of `classes`."""
        return [self.novelty.get(name, 0) for name in self.classes]

    @property
    def appearance_channels(self) -> slice:
        """The channels of a query's embedding that describe the object, and not its context."""
        start = -self.recipe.architecture.appearance_offset * self.backbone.width
        return slice(start, start + self.backbone.width or None)

    @model_validator(mode="after")
    def _check_class_names(self) -> Self:
        leaf_names = find_names(self.classes, self.taxonomy.leaves, "the groups")
        if not leaf_names == self.classes == list(self.class_ids):
            raise ValueError("classes, class_ids and groups must spell each class identically")
        if len(set(self.probe_labels).difference(self.classes)) > self.dismisses:
            raise ValueError("probe_labels must list only classes of the model")
        if self.recipe.has_query_decoder != (self.backbone.vit is not None):
            raise ValueError(f"backbone.vit does not suit recipe.network={self.recipe.network!r}")
        return self

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read and migrate `model.json` in `directory`. Raises `KindofError` if invalid or too new."""
        path = directory / SPEC_FILE
        with translate_read_errors(describe_damaged_file(path)):
            content = json.loads(path.read_bytes())
        with translate_read_errors(path, KindofError):
            version = content.get("format_version") if isinstance(content, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("not a kindof model; give a directory that `kindof train` wrote")
            if version > FORMAT_VERSION:
                raise ValueError(f"format_version {version} is newer than this kindof reads; upgrade kindof")
            delete_retired_keys(content)
            spec = cls.model_validate(migrate_format_1(content) if version == 1 else content)
        return spec.with_directory(directory)

    def with_ancestor(self, ancestor: "ModelSpec") -> Self:
        """Return a copy whose `ancestry` also covers `ancestor`, or is None if either has no record."""
        previous = self.ancestry if self.origin else Supervision()
        added = ancestor.supervision
        return self.model_copy(update={"ancestry": previous.merge(added) if previous and added else None})

    def with_directory(self, directory: Path) -> Self:
        """Return a copy whose backbone, if it is fine-tuned, is read from `directory`."""
        path = directory / BACKBONE_FILE if self.backbone.vit else None
        return self.model_copy(update={"backbone": self.backbone.model_copy(update={"weights_path": path})})

    def save(self, directory: Path) -> None:
        """Write `model.json` in `directory` atomically."""
        with write_atomically(directory / SPEC_FILE) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
