"""The text embeddings that SigLIP's image embeddings are compared with. A model's namer stores them."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kindof.config import BackboneSpec
from kindof.config.model_spec import NAMER_FILE
from kindof.errors import KindofError, translate_read_errors
from kindof.heads.namer import SEMANTIC_LOGIT_SCALE
from kindof.model.files import find_model
from kindof.taxonomy.vocabulary import STUFF, TEACHER_VOCABULARY_PATH, THING


class Vocabulary(NamedTuple):
    """V names of things, parts and stuff."""

    embeddings: Tensor  # [V, E], unit vectors
    kinds: Tensor  # [V], `THING`, `PART` or `STUFF`
    metadata: dict[str, str]  # of the namer file: `senses`, `names` and `kinds`

    @classmethod
    def load(cls, backbone: BackboneSpec, fallback: str | None) -> Self:
        """Read the vocabulary of the model that holds `backbone`, or else that of `fallback`.

        Args:
            backbone: The initial model's backbone.
            fallback: A model or a vocabulary file, or None for the shipped vocabulary.

        Raises:
            KindofError: Neither has a vocabulary, or a namer file is damaged.
        """
        if backbone.weights_path and (own := cls._read_file(backbone.weights_path.with_name(NAMER_FILE))):
            return own
        path = Path(fallback or TEACHER_VOCABULARY_PATH).expanduser()
        if vocabulary := cls._read_file(
            path if path.is_file() else find_model(fallback or path) / NAMER_FILE
        ):
            return vocabulary
        raise KindofError(
            f"{path} has no text vocabulary; set mining.teachers.vocabulary to a pretrained model,"
            " or mining.teachers.siglip to none"
        )

    @classmethod
    def _read_file(cls, path: Path) -> Self | None:
        if not path.is_file():
            return None
        message = f"{path} is damaged, or is not a namer"
        with translate_read_errors(message, SafetensorError, KeyError), safe_open(path, "pt") as file:
            tensor_names = file.keys()
            if "vocabulary" not in tensor_names:
                return None
            metadata = file.metadata() or {}
            kinds = [int(kind) for kind in metadata["kinds"].split()]
            return cls(file.get_tensor("vocabulary").float(), torch.tensor(kinds), metadata)

    def score_kinds(self, embeddings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for `embeddings` [K, E], P(thing), P(stuff) and the cosine to the nearest thing."""
        cosines = embeddings.float() @ self.embeddings.T
        probabilities = (SEMANTIC_LOGIT_SCALE * cosines).softmax(dim=1)
        is_thing = self.kinds == THING
        thing = probabilities @ is_thing.float()
        stuff = probabilities @ (self.kinds == STUFF).float()
        return thing, stuff, cosines.masked_fill(~is_thing, -1).amax(dim=1)
