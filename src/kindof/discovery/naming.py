"""A suggested name for each group: the shipped noun that is nearest to its members' embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from kindof.discovery.results import DetectedInstance, Group
from kindof.discovery.store import DetectionStore
from kindof.errors import KindofError
from kindof.portable.box_ops import Floats
from kindof.semantics import embed_regions, load_vocabulary, siglip
from kindof.system.progress import log

NameSource = Literal["auto", "model", "siglip"]

_PURPOSE = "--name-with siglip"
_MODEL_MEMBER_COUNT = 32  # most typical members whose semantic embeddings are averaged
_CROP_COUNT = 4  # per group, for SigLIP 2
# With `auto`, SigLIP 2 must cost a fraction of detection: a crop takes about as long as an image.
_AUTO_MIN_IMAGES = 100
_AUTO_IMAGES_PER_CROP = 4
_MIN_PROBABILITY = 0.1


def check_name_source(source: NameSource) -> None:
    """Raise `KindofError` if `source` is invalid, or needs an extra that is not installed."""
    if source not in get_args(NameSource):
        raise KindofError(f"--name-with must be auto, model or siglip, not {source!r}")
    if source == "siglip":
        siglip.check_extra_installed(_PURPOSE)


def suggest_names(
    groups: Sequence[Group], store: DetectionStore, source: NameSource, image_count: int
) -> list[Group]:
    """Return `groups`, which are in rank order, with their `suggested_name`.

    Args:
        groups: The groups, whose members are in `store`.
        store: Supplies the model's semantic embeddings, and caches SigLIP 2's.
        source: `siglip` embeds crops of every group. `auto` does so for the first groups of a large
            collection, if SigLIP 2 is already downloaded. The other groups use the model's embeddings.
        image_count: The size of the collection.
    """
    siglip_count = len(groups) if source == "siglip" else 0
    if source == "auto" and groups and image_count >= _AUTO_MIN_IMAGES and siglip.is_siglip_available():
        siglip_count = image_count // (_AUTO_IMAGES_PER_CROP * _CROP_COUNT)
    _embed_new_crops([m for group in groups[:siglip_count] for m in group.members[:_CROP_COUNT]], store)
    named_groups = []
    has_embeddings = False
    for rank, group in enumerate(groups):
        embeddings = store.read_semantics(
            "siglip", group.members[:_CROP_COUNT] if rank < siglip_count else []
        )
        embeddings = embeddings or store.read_semantics("model", group.members[:_MODEL_MEMBER_COUNT])
        has_embeddings |= bool(embeddings)
        name = find_nearest_noun(np.array(embeddings)) if embeddings else None
        named_groups.append(replace(group, suggested_name=name))
    if groups and not has_embeddings:
        log.info("This model has no semantic embeddings; for suggested names, add --name-with siglip.")
    return named_groups


def find_nearest_noun(embeddings: Floats) -> str | None:
    """Return the likeliest shipped noun for one object class's `embeddings` [n, E], or None if unlikely."""
    vocabulary = load_vocabulary()
    if embeddings.shape[1] != vocabulary.embeddings.shape[1]:  # the model had another teacher
        return None
    mean = embeddings.mean(axis=0, dtype=np.float64)
    weights = np.exp(siglip.LOGIT_SCALE * vocabulary.embeddings @ mean) * ~vocabulary.is_group
    nouns, noun_indices = np.unique(vocabulary.nouns, return_inverse=True)
    probabilities = np.bincount(noun_indices, weights) / weights.sum()
    return str(nouns[probabilities.argmax()]) if probabilities.max() >= _MIN_PROBABILITY else None


def _embed_new_crops(members: Sequence[DetectedInstance], store: DetectionStore) -> None:
    """Store SigLIP 2's embedding of each of `members` that has none, and whose image is readable."""
    missing = [member for member in members if not store.read_semantics("siglip", [member])]
    regions = [(member.picture.path, member.detection.box) for member in missing]
    for index, embedding in embed_regions(regions, _PURPOSE):
        member = missing[index]
        store.insert_semantics("siglip", member.picture.digest, member.detection_index, embedding)
