"""A two-class model spec, and synthetic graph outputs for it."""

import numpy as np

from kindof.config.model_spec import BackboneSpec, ModelSpec, Preprocessing, Thresholds
from kindof.inference import build_postprocessor
from kindof.portable.outputs import OUTPUT_NAMES, GraphOutputs
from kindof.taxonomy import load_shipped_taxonomy

SPEC = ModelSpec(
    classes=["dog", "car"],
    class_ids={"dog": 18, "car": 3},
    groups=load_shipped_taxonomy().groups,
    backbone=BackboneSpec(id="none", revision="", width=8, patch=14),
    preprocessing=Preprocessing(size=448),
    thresholds=Thresholds(known=0.4, unknown=0.5, leaf=0.3, sure_leaf=0.5, group=0.5),
)
NODES = ["dog", "car", "living", "animal", "vehicle", "land"]
LEFT = (0.1, 0.2, 0.4, 0.8)
RIGHT = (0.6, 0.2, 0.9, 0.8)


def make_query(box=LEFT, known=0.9, unknown=0.8, semantics=(), **node_scores):
    """Return one query's outputs. `node_scores` are keyed by the names in `NODES`."""
    nodes = [node_scores.get(name, 0) for name in NODES]
    return GraphOutputs(
        boxes=box, nodes=nodes, known=known, unknown=unknown, senses=[], semantics=semantics, embeddings=[]
    )


def make_outputs(*queries):
    """Stack `queries` into one image's graph outputs."""
    columns = {name: [getattr(query, name) for query in queries] for name in OUTPUT_NAMES}
    return GraphOutputs(**columns).map_arrays(lambda column: np.array(column, np.float32))


def postprocess_queries(*queries, threshold=None, spec=SPEC):
    """Return the detections for `queries` in an image of 200 x 100 pixels."""
    return build_postprocessor(spec)(make_outputs(*queries), 200, 100, threshold)
