"""Duplicate image detection: exact by content digest, and approximate by perceptual hash."""

from collections.abc import Iterable, Sequence
from enum import IntFlag
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from kindof.errors import translate_read_errors
from kindof.portable.image_io import read_image, resize_image
from kindof.system.filesystem import compute_file_digest, write_atomically

NEAR_DUPLICATE_DISTANCE = 6  # Hamming distance of 64-bit hashes; unrelated images are at about 32
_SAME_IMAGE_DISTANCE = 2  # tolerates resizing and recompression
_CHANCE_MATCH_RATE = 3e-8  # of pairs of unrelated images within that distance; about 1e-8 in COCO
_THUMBNAIL_SIZE = 32
_DCT_BASIS = np.cos(np.pi * np.outer(np.arange(1, 9), np.arange(_THUMBNAIL_SIZE) + 0.5) / _THUMBNAIL_SIZE)


class Fingerprint(NamedTuple):
    """The file digest and the 64-bit perceptual hash of an image."""

    digest: str
    perceptual_hash: int  # the 8 x 8 lowest DCT frequencies, thresholded at their median


class ImageRole(IntFlag):
    """How a model, or a model that initialized it, used an image."""

    TRAINING = 1
    VALIDATION = 2  # held out, and not trained on since
    UNRECORDED = 4  # either of those, in a file that has no roles


class SeenImage(NamedTuple):
    """One row of a model's record of its images: too few bytes to reconstruct the image."""

    digest_prefix: int
    perceptual_hash: int
    roles: ImageRole


class SeenCounts(NamedTuple):
    """Numbers of images by role. An image with several roles counts for the first."""

    training: int
    unrecorded: int
    validation: int


def compute_fingerprint(path: Path) -> Fingerprint:
    """Decode and hash the image at `path`. Raises `KindofError` if the image is corrupt."""
    grayscale = resize_image(read_image(path), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE).mean(axis=2)
    coefficients = (_DCT_BASIS @ grayscale @ _DCT_BASIS.T).round(3)
    bits = np.packbits(coefficients > np.median(coefficients))
    return Fingerprint(compute_file_digest(path), int.from_bytes(bits.tobytes()))


def is_near_duplicate(
    perceptual_hash: int, other_hashes: NDArray[np.uint64], max_distance: int = NEAR_DUPLICATE_DISTANCE
) -> NDArray[np.bool_]:
    """Return a mask of the `other_hashes` within Hamming distance `max_distance` of `perceptual_hash`."""
    return np.bitwise_count(other_hashes ^ np.uint64(perceptual_hash)) <= max_distance


def group_near_duplicates(
    perceptual_hashes: Sequence[int], file_names: Sequence[str], max_distance: int = NEAR_DUPLICATE_DISTANCE
) -> NDArray[np.intp]:
    """Return a group id per image: its connected component among hashes within `max_distance`.

    Roboflow's augmented copies may be flipped or rotated, so `file_names` equal before `.rf.` also connect.
    """
    hashes = np.array(perceptual_hashes, dtype=np.uint64)
    group_ids = np.arange(len(hashes))
    first_copy_indices: dict[str, int] = {}
    for index, (perceptual_hash, name) in enumerate(zip(perceptual_hashes, file_names, strict=True)):
        is_duplicate = is_near_duplicate(perceptual_hash, hashes[: index + 1], max_distance)
        if ".rf." in name:
            is_duplicate[first_copy_indices.setdefault(name.partition(".rf.")[0], index)] = True
        connected_ids = np.unique(group_ids[: index + 1][is_duplicate])
        if len(connected_ids) > 1:
            group_ids[np.isin(group_ids, connected_ids)] = connected_ids[0]
    return group_ids


def save_fingerprints(
    training: Iterable[Fingerprint],
    validation: Iterable[Fingerprint],
    path: Path,
    inherited_rows: Sequence[SeenImage],
) -> None:
    """Write `inherited_rows`, and the fingerprints of the `training` and `validation` images, to `path`."""
    roles = {(row.digest_prefix, row.perceptual_hash): row.roles for row in inherited_rows}
    for key in map(_encode_row, validation):
        roles[key] = roles.get(key, ImageRole.VALIDATION) | ImageRole.VALIDATION
    roles |= dict.fromkeys(map(_encode_row, training), ImageRole.TRAINING)
    images = np.array(list(roles), dtype=np.uint64)
    flags = np.array(list(roles.values()), dtype=np.uint8)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save({"images": images, "roles": flags}))


def load_fingerprints(path: Path) -> list[SeenImage] | None:
    """Return the rows stored at `path`, or None if it does not exist."""
    if not path.exists():
        return None
    with translate_read_errors(path, SafetensorError, KeyError):
        tensors = load_file(path)
        images = tensors["images"].tolist()
        roles = tensors["roles"].tolist() if "roles" in tensors else [ImageRole.UNRECORDED] * len(images)
        rows = zip(images, roles, strict=True)
        return [SeenImage(digest, hash_, ImageRole(role)) for (digest, hash_), role in rows]


def count_seen_images(fingerprints: Iterable[Fingerprint], stored_rows: Sequence[SeenImage]) -> SeenCounts:
    """Count the `fingerprints` with an exact or near duplicate in `stored_rows`, by its role.

    Near duplicates are not counted if there are so few that unrelated images may explain them.
    """
    digests, hashes, roles = np.array(stored_rows, dtype=np.uint64).reshape(-1, 3).T.copy()
    role_order = ImageRole.TRAINING, ImageRole.UNRECORDED, ImageRole.VALIDATION
    rows = list(map(_encode_row, fingerprints))
    exact_roles: list[ImageRole] = []
    near_roles: list[ImageRole] = []
    for digest, hash_ in rows:
        is_exact = digests == digest
        is_duplicate = is_exact | is_near_duplicate(hash_, hashes, _SAME_IMAGE_DISTANCE)
        if image_roles := ImageRole(int(np.bitwise_or.reduce(roles[is_duplicate]))):
            role = next(role for role in role_order if role in image_roles)
            (exact_roles if is_exact.any() else near_roles).append(role)
    if len(near_roles) <= _CHANCE_MATCH_RATE * len(rows) * len(stored_rows):
        near_roles = []
    return SeenCounts(*map((exact_roles + near_roles).count, role_order))


def get_digest_prefix(digest: str) -> int:
    """Return the first 64 bits of the hexadecimal `digest`."""
    return int(digest[:16], 16)


def _encode_row(fingerprint: Fingerprint) -> tuple[int, int]:
    return get_digest_prefix(fingerprint.digest), fingerprint.perceptual_hash
