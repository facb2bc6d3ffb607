"""A namer, which is distilled from a teacher, maps a query to WordNet senses or to a semantic embedding."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from kindof.errors import translate_read_errors
from kindof.portable.outputs import GraphOutputs

SEMANTIC_LOGIT_SCALE = 100
"""Multiplies the cosine of an image and a text embedding, about as in SigLIP 2."""
_OUTPUT_SCALE = 0.05  # of the layers' output, since the teacher's embeddings have unit length


class Namer(nn.Module):
    """Shapes: D embedding channels, of which the last I give the in-domain score, and K senses."""

    # These attribute names are tensor names in namer files.
    landmarks: Tensor  # [centroids, I], unit centroids of the training images' embeddings
    familiar: Tensor  # [2], the in-domain scores between which the output's weight rises from 0 to 1

    def __init__(
        self, width: int, hidden_width: int, output_width: int, centroid_shape: Sequence[int]
    ) -> None:
        super().__init__()
        self.image_width = centroid_shape[1]
        self.hidden = nn.Linear(width, hidden_width)
        self.output = nn.Linear(hidden_width, output_width)
        self.register_buffer("landmarks", torch.zeros(*centroid_shape))
        self.register_buffer("familiar", torch.tensor([-2.0, -1.0]))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` [..., D] to probabilities [..., K], scaled to 0 for out-of-domain images."""
        low, high = self.familiar
        in_domain_score = self.compute_in_domain_score(embeddings[..., -self.image_width :])
        weight = ((in_domain_score - low) / (high - low)).clamp(0, 1)
        return self.compute_logits(embeddings).softmax(dim=-1) * weight[..., None]

    def extend_outputs(self, outputs: GraphOutputs[Tensor]) -> GraphOutputs[Tensor]:
        """Return `outputs` with this namer's field filled in."""
        return outputs._replace(senses=self(outputs.embeddings))

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` [..., D] to the last layer's output: the sense logits [..., K]."""
        return self.output(F.gelu(self.hidden(embeddings)))

    def compute_in_domain_score(self, image_embedding: Tensor) -> Tensor:
        """Return the cosine similarity of `image_embedding` [..., I] to the nearest training centroid."""
        return (F.normalize(image_embedding, dim=-1) @ self.landmarks.T).amax(dim=-1)


class SemanticNamer(Namer):
    """Predicts a box's SigLIP 2 image embedding of E channels. Only its training reads `vocabulary`."""

    center: Tensor  # [E], the mean of the teacher's embeddings
    vocabulary: Tensor  # [K, E], unit vectors

    def __init__(self, width: int, hidden_width: int, vocabulary: Tensor, centroid_shape: Sequence[int]):
        super().__init__(width, hidden_width, vocabulary.shape[1], centroid_shape)
        self.register_buffer("center", torch.zeros(vocabulary.shape[1]))
        self.register_buffer("vocabulary", vocabulary.float())

    def embed_queries(self, embeddings: Tensor) -> Tensor:
        """Map `embeddings` [..., D] to unit vectors [..., E] in the teacher's space."""
        return F.normalize(self.center + _OUTPUT_SCALE * self.compute_logits(embeddings).float(), dim=-1)

    def extend_outputs(self, outputs: GraphOutputs[Tensor]) -> GraphOutputs[Tensor]:
        return outputs._replace(semantics=self.embed_queries(outputs.embeddings))


def drop_state_inputs(path: Path, state_width: int) -> bytes:
    """Return the `SemanticNamer` file at `path`, changed to ignore the first `state_width` input channels.

    Tuning a decoder changes its state, but not the backbone's tokens. Pretraining drops the state at random.
    """
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    weight = tensors["hidden.weight"]
    tensors["hidden.weight"] = F.pad(weight[:, state_width:], (state_width, 0))
    return save(tensors, metadata)


def load_namer(path: Path) -> Namer:
    """Load the namer at `path`, in evaluation mode. Raises `KindofError` if the file is invalid."""
    message = f"{path} is damaged, or is not a namer"
    with translate_read_errors(message, SafetensorError, RuntimeError, KeyError):
        state = load_file(path)
        hidden_width, width = state["hidden.weight"].shape
        centroid_shape = state["landmarks"].shape
        if "vocabulary" in state:
            namer: Namer = SemanticNamer(width, hidden_width, state["vocabulary"], centroid_shape)
        else:
            namer = Namer(width, hidden_width, len(state["output.bias"]), centroid_shape)
        namer.load_state_dict(state)
    return namer.eval()
