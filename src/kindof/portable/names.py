"""Normalization of class names and of text prompts."""

import re
import unicodedata
from functools import lru_cache

_VOC_ALIASES = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
# Matches only separators between words: `A-` stays distinct from `A`, and `1_1` from `11`.
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])")
LIST_SEPARATOR = re.compile("[,;\t\r\n\uff0c\u3001]")  # the last two are East Asian commas
# The byte-order mark and zero-width space of pasted text, and the control characters that XML forbids.
_ZERO_WIDTH = re.compile(r"[\ufeff\u200b\x00-\x08\x0e-\x1b]")
_LEADING_ARTICLE = re.compile(r"^(?:(?:an? |the )?(?:photo|picture|image) of )?(?:(?:an?|the) )?(?=\S)")


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Return the lookup key of `name`: the same for `Dining_Table`, `dining table` and `diningtable`.

    A name with one letter is a symbol, as in chess or character recognition, so `K` and `k` differ.
    """
    text = unicodedata.normalize("NFKC", clean_name(name)).strip()
    is_symbol = sum(map(str.isalpha, text)) == 1
    key = _WORD_SEPARATOR.sub("", text if is_symbol else text.casefold())
    return _VOC_ALIASES.get(key, key)


def normalize_text(text: str) -> str:
    """Return `text` in lower case, with spaces for underscores, and without a leading `a photo of a`."""
    words = unicodedata.normalize("NFKC", text).lower().replace("_", " ").split()
    return _LEADING_ARTICLE.sub("", " ".join(words).rstrip(". "))


@lru_cache(maxsize=2**16)
def clean_name(name: str) -> str:
    """Remove zero-width characters, collapse whitespace and apply Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(_ZERO_WIDTH.sub("", name).split()))
