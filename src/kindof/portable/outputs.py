"""The named outputs of a model's graph."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Array = TypeVar("Array")
Result = TypeVar("Result")


class GraphOutputs(NamedTuple, Generic[Array]):
    """Tensors or NumPy arrays for Q queries. A batch has a leading dimension B, which one image lacks.

    The field names are the output names of the ONNX and OpenVINO graphs. It is a tuple only because tracing
    requires one: construct it by keyword and read it by name.
    """

    boxes: Array  # [Q, 4] xyxy, as fractions of the image size
    nodes: Array  # [Q, N] scores of the classes, then the groups, then the dismiss node if there is one
    known: Array  # [Q] probability that the box is correct when labelled with its top class
    unknown: Array  # [Q] probability that the box holds a complete object of any class
    senses: Array  # [Q, K] the namer's probabilities; K is 0 unless it is a strict model's
    embeddings: Array  # [Q, D] backbone features pooled over the box
    semantics: Array  # [Q, E] unit vectors in SigLIP 2's space; E is 0 without a transformer model's namer

    def map_arrays(self, function: Callable[[Array], Result]) -> "GraphOutputs[Result]":
        """Return the outputs with `function` applied to each field."""
        return GraphOutputs(**{name: function(array) for name, array in self._asdict().items()})


OUTPUT_NAMES = GraphOutputs._fields
