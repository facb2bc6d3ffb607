"""The tables of networks and heads. Other code reads the properties through `Recipe`."""

from typing import NamedTuple


class Architecture(NamedTuple):
    """The properties of a network that are known without building it or importing PyTorch."""

    implementation: str  # `module:Class` of a `BoxDecoder` or a `Network`, relative to `kindof.networks`
    recipe_keys: tuple[str, ...]  # the network-specific recipe keys that it reads
    shape_keys: tuple[str, ...]  # the recipe keys that determine its weights' shapes
    has_box_decoder: bool = False  # it decodes a ViT's features; otherwise it includes a ResNet
    has_refiner: bool = False
    has_query_decoder: bool = False
    appearance_offset: int = 1  # where an embedding's object features start, in backbone widths from its end
    has_learned_queries: bool = False
    has_focal_matcher: bool = False  # whether its matching cost is the focal loss with `FOCAL_ALPHA`
    has_oln_scores: bool = True  # whether it implements `Network.score_localization`

    @property
    def proposal_keys(self) -> set[str]:
        """The recipe keys that may change the boxes which a network with given weights proposes."""
        return {"queries", *self.recipe_keys} - set(CACHED_TRAINING_KEYS)


class HeadTraits(NamedTuple):
    """The properties of a head that are known without importing it. A custom head has the defaults."""

    implementation: str  # `module:Class` of a `Head`, relative to `kindof.heads`
    is_traceable: bool = False  # whether it can be compiled and exported
    supports_feature_memory: bool = False
    has_sparse_objectness: bool = False  # whether some queries get no objectness gradient


BUILTIN_HEADS = {
    "taro": HeadTraits(
        "taro:TaroHead", is_traceable=True, supports_feature_memory=True, has_sparse_objectness=True
    ),
    "prob": HeadTraits("prob:ProbHead"),
    "flat": HeadTraits("flat:FlatHead"),
}


JOINT_TRAINING_KEYS = ("mosaics", "hidden", "epochs", "learning_rate", "weight_decay", "plenty", "calibrator")
CACHED_TRAINING_KEYS = (*JOINT_TRAINING_KEYS, "head_epochs", "head_learning_rate", "rarity_power")
DENSE_SHAPE_KEYS = ("dense.width", "dense.bottleneck_width", "dense.dilations", "dense.slot_side_lengths")
DETR_DEPTH_KEYS = ("detr.encoder_layers", "detr.decoder_layers")

ARCHITECTURES = {
    "transformer": Architecture(
        "transformer.network:TransformerNetwork",
        recipe_keys=(*JOINT_TRAINING_KEYS, "transformer", "pretraining"),
        shape_keys=("transformer.width", "transformer.layer_count", "hidden"),
        has_box_decoder=True,
        has_query_decoder=True,
    ),
    "dino": Architecture(
        "decoders.dense:DenseBoxDecoder",
        recipe_keys=(*CACHED_TRAINING_KEYS, "dense", "dropout", "refiner", "refiner_epochs"),
        shape_keys=(*DENSE_SHAPE_KEYS, "refiner.width", "refiner.window_cells"),
        has_box_decoder=True,
        has_refiner=True,
        appearance_offset=2,
    ),
    "deformable-detr": Architecture(
        "papers.deformable_detr:DeformableDetrNetwork",
        recipe_keys=("detr", "dropout", "selection"),
        shape_keys=("detr.width", "detr.feed_forward", *DETR_DEPTH_KEYS, "queries"),
        has_learned_queries=True,
        has_focal_matcher=True,
        has_oln_scores=False,
    ),
    "faster-rcnn": Architecture(
        "papers.faster_rcnn:FasterRcnnNetwork",
        recipe_keys=("rcnn", "selection"),
        shape_keys=("rcnn.width", "rcnn.pyramid_width"),
    ),
}
