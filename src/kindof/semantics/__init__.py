"""SigLIP 2's embedding space: the shipped vocabulary, and embeddings of other texts and of image crops."""

from kindof.semantics.regions import embed_boxes, embed_regions
from kindof.semantics.text import embed_texts, find_text_embedding
from kindof.taxonomy.vocabulary import PART, STUFF, THING, ShippedVocabulary, load_vocabulary

__all__ = [
    "PART",
    "STUFF",
    "THING",
    "ShippedVocabulary",
    "embed_boxes",
    "embed_regions",
    "embed_texts",
    "find_text_embedding",
    "load_vocabulary",
]
