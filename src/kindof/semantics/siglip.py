"""SigLIP 2's text and image encoders. They need the `siglip` extra, which is imported on first use."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kindof.errors import KindofError, translate_read_errors
from kindof.system.progress import log, track_progress

MODEL_ID = "google/siglip2-base-patch16-224"
REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
PROMPT_TEMPLATE = "a photo of a {}."
WIDTH = 768
LOGIT_SCALE = 100
"""Multiplies the cosine of an image and a text embedding, about as in SigLIP 2."""

_TOKEN_COUNT = 64  # the encoder pools its last position, so every text is padded to this length
_IMAGE_SIZE = 160  # pixels, as the teachers' crops
_BATCH_SIZE = 16
_WEIGHT_FILES = ["config.json", "model.safetensors"]
_TOKENIZER_FILE = "tokenizer.json"


def is_siglip_available() -> bool:
    """Return whether the `siglip` extra is installed, and the weights are already downloaded."""
    from kindof.system.hub import find_cached_snapshot

    return _is_extra_installed() and find_cached_snapshot(MODEL_ID, _WEIGHT_FILES, REVISION) is not None


def check_extra_installed(purpose: str) -> None:
    """Raise a `KindofError` that names `purpose` if the `siglip` extra is not installed."""
    if not _is_extra_installed():
        raise KindofError(f"{purpose} needs SigLIP 2; install it with: pip install 'kindof[siglip]'")


def encode_phrases(phrases: Sequence[str], purpose: str) -> Iterator[NDArray[np.float32]]:
    """Yield the unit embedding [E] of each of the lower-case `phrases` in `PROMPT_TEMPLATE`.

    Raises:
        KindofError: A phrase has too many tokens, or the encoder is unavailable for `purpose`.
    """
    directory = _resolve_snapshot([*_WEIGHT_FILES, _TOKENIZER_FILE], purpose)
    prompts = [PROMPT_TEMPLATE.format(phrase) for phrase in phrases]
    tokens = [encoding.ids for encoding in map(_load_tokenizer(directory).encode, prompts)]
    for phrase, token_ids in zip(phrases, tokens, strict=True):
        if len(token_ids) > _TOKEN_COUNT:
            raise KindofError(f"the text {phrase[:30]!r}... has more than {_TOKEN_COUNT} tokens; shorten it")
    model = _load_encoder("SiglipTextModel", directory)
    starts = range(0, len(tokens), _BATCH_SIZE)
    for start in track_progress(starts, "Embedding text", len(starts)):
        yield from _run_encoder(model, np.array(tokens[start : start + _BATCH_SIZE]))


def load_image_encoder(purpose: str) -> Any:
    """Return the image encoder. Raise a `KindofError` that names `purpose` if it is unavailable."""
    return _load_encoder("SiglipVisionModel", _resolve_snapshot(_WEIGHT_FILES, purpose))


def embed_images(images: Sequence[Image.Image], purpose: str = "embedding images") -> NDArray[np.float32]:
    """Return the unit embeddings [len(images), E] of `images`, which are stretched to squares.

    Args:
        images: Crops of objects, with a small margin.
        purpose: What needs the encoder, for an error message. The encoder is downloaded on first use.

    Raises:
        KindofError: The `siglip` extra is not installed, or the download fails.
    """
    model = load_image_encoder(purpose)
    embeddings = np.zeros((len(images), WIDTH), np.float32)
    for start in range(0, len(images), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        squares = [image.convert("RGB").resize((_IMAGE_SIZE, _IMAGE_SIZE)) for image in images[batch]]
        pixels = np.array(squares, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1
        embeddings[batch] = _run_encoder(model, pixels, interpolate_pos_encoding=True)
    return embeddings


def _is_extra_installed() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


def _resolve_snapshot(file_names: list[str], purpose: str) -> Path:
    """Return the directory of the pinned revision, downloading `file_names` if they are not cached."""
    check_extra_installed(purpose)
    from kindof.system import hub

    if snapshot := hub.find_cached_snapshot(MODEL_ID, file_names, REVISION):
        return snapshot
    log.info("Downloading %s (1.5 GB, once) for %s.", MODEL_ID, purpose)
    with translate_read_errors(f"{purpose} needs {MODEL_ID}, which cannot be downloaded", Exception):
        return Path(hub.snapshot_download(MODEL_ID, revision=REVISION, allow_patterns=file_names))


@cache
def _load_tokenizer(directory: Path) -> Any:
    from tokenizers import Tokenizer

    with translate_read_errors(f"the tokenizer in {directory} is damaged", Exception):
        tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
    tokenizer.enable_padding(length=_TOKEN_COUNT)
    tokenizer.encode_special_tokens = True  # `<eos>` in a phrase is text
    return tokenizer


@cache
def _load_encoder(class_name: str, directory: Path) -> Any:
    import transformers

    from kindof.system.teacher_loading import load_teacher

    return load_teacher(getattr(transformers, class_name), directory)


def _run_encoder(model: Any, inputs: NDArray[Any], **options: bool) -> NDArray[np.float32]:
    import torch

    with torch.inference_mode():
        return torch.nn.functional.normalize(model(torch.from_numpy(inputs), **options).pooler_output).numpy()
