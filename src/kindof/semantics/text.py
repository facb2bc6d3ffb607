"""Text embeddings: from the shipped vocabulary, else from the cache, else from SigLIP 2's text encoder."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kindof.errors import KindofError, format_truncated_list
from kindof.portable.names import normalize_text
from kindof.semantics import siglip
from kindof.system.cache import get_cache_path, read_cache_entry, write_cache_entry
from kindof.taxonomy.vocabulary import load_vocabulary

MAX_TEXT_LENGTH = 200  # characters
MAX_ENCODED_TEXTS = 1000  # per call
_ENCODER_LOCK = threading.Lock()  # concurrent first calls, as in the server, would each load the encoder


def embed_texts(texts: Sequence[str]) -> NDArray[np.float32]:
    """Return the unit embeddings [len(texts), E] of "a photo of a TEXT." for `texts`.

    Args:
        texts: Nouns or phrases. One that is neither shipped nor cached runs the text encoder, which is
            downloaded on first use.

    Raises:
        KindofError: A text is empty or too long, too many need the encoder, or it is unavailable.
    """
    phrases = [normalize_text(text) for text in texts]
    for text, phrase in zip(texts, phrases, strict=True):
        if not phrase:
            raise KindofError(f"the text {text[:30]!r} is empty; give a noun, such as penguin")
        if len(phrase) > MAX_TEXT_LENGTH:
            raise KindofError(f"the text {text[:30]!r}... has more than {MAX_TEXT_LENGTH} characters")
    embeddings = {phrase: find_text_embedding(phrase) for phrase in phrases}
    missing = [phrase for phrase, embedding in embeddings.items() if embedding is None]
    if len(missing) > MAX_ENCODED_TEXTS:
        raise KindofError(
            f"{len(missing):,} texts are not in the shipped vocabulary; the limit is {MAX_ENCODED_TEXTS:,}"
        )
    if missing:
        purpose = f"text outside the shipped vocabulary ({format_truncated_list(missing)})"
        with _ENCODER_LOCK:
            for phrase, embedding in zip(missing, siglip.encode_phrases(missing, purpose), strict=True):
                write_cache_entry(get_text_cache_path(phrase), embedding.tobytes())
                embeddings[phrase] = embedding
    return np.array([embeddings[phrase] for phrase in phrases], np.float32).reshape(-1, siglip.WIDTH)


def find_text_embedding(text: str) -> NDArray[np.float32] | None:
    """Return the shipped or cached embedding [E] of `text`, or None. It never runs the encoder."""
    vocabulary = load_vocabulary()
    if (index := vocabulary.find_index(text)) is not None:
        return vocabulary.embeddings[index]
    content = read_cache_entry(get_text_cache_path(normalize_text(text)))
    return None if content is None else np.frombuffer(content, np.float32)


def get_text_cache_path(phrase: str) -> Path:
    """Return the cache entry of `phrase`, which is an output of `normalize_text`."""
    return get_cache_path("text", siglip.REVISION, siglip.PROMPT_TEMPLATE, phrase)
