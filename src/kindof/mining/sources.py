"""Proposal sources. Each returns one image's boxes, with ranking scores and confidences."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, FiniteFloat, TypeAdapter
from scipy import ndimage
from torch import Tensor

from kindof.config.mining import PROPOSAL_SOURCES, MiningConfig
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.mining.structures import MiningImage
from kindof.networks import Proposals
from kindof.networks.backbones.features import normalize_tokens
from kindof.networks.box_ops import compute_overlaps, compute_token_centers
from kindof.portable.image_io import read_image, resize_image
from kindof.system.cache import get_cache_path, read_cache_entry, write_cache_entry
from kindof.system.filesystem import check_file_unchanged, compute_file_digest
from kindof.system.parsing import MAX_JSON_BYTES, read_bytes
from kindof.system.progress import log
from kindof.system.threads import get_thread_limit


class ScoredBoxes(NamedTuple):
    boxes: Tensor  # [N, 4], xyxy as fractions of the image
    scores: Tensor  # [N], for ranking
    confidence: Tensor  # [N], from 0 to 1


ProposalSource = Callable[[MiningImage], ScoredBoxes]


def propose_nothing(_image: MiningImage) -> ScoredBoxes:
    return ScoredBoxes(torch.empty(0, 4), torch.empty(0), torch.empty(0))


def score_detector_proposals(proposals: Proposals, config: MiningConfig) -> ScoredBoxes:
    """Return one image's `proposals`, scored by the product of their scores to `config.score_powers`."""
    logits = torch.stack(list(proposals.scores.values()), dim=-1)[0]
    probabilities = dict(zip(proposals.scores, logits.sigmoid().unbind(dim=1), strict=True))
    scores = proposals.valid[0].to(logits.dtype)
    for name, power in config.score_powers.items():
        scores = scores * probabilities[name] ** power if power else scores
    confidence = (scores - config.min_score) / (config.full_confidence_score - config.min_score)
    return ScoredBoxes(proposals.boxes[0], scores, confidence.clamp(0, 1))


def propose_freesolo(image: MiningImage, feature_map: Tensor, config: MiningConfig) -> ScoredBoxes:
    """Run FreeSOLO's first stage on `feature_map` [C, H, W], keeping each query's own mask component."""
    _, height, width = feature_map.shape
    map_size = torch.tensor([width, height])
    keys = normalize_tokens(feature_map.float().cpu().flatten(1).T[None])[0]
    grid = keys.T.unflatten(1, (height, width))
    queries = torch.cat([F.adaptive_avg_pool2d(grid, size).flatten(1).T for size in config.freesolo_grids])
    centers = torch.cat([compute_token_centers(size, keys.device) for size in config.freesolo_grids])
    similarity = F.normalize(queries, dim=1) @ keys.T
    low, high = similarity.aminmax(dim=1, keepdim=True)
    soft_masks = ((similarity - low) / (high - low).clamp(min=1e-6)).unflatten(1, (height, width)).numpy()
    rows = []
    for mask, (x, y) in zip(soft_masks, (centers * map_size).int().tolist(), strict=True):
        components, _ = ndimage.label(mask > config.freesolo_mask_threshold)
        if label := components[y, x]:
            y_range, x_range = ndimage.find_objects(components)[label - 1]
            score = mask[components == label].mean()
            rows.append([x_range.start, y_range.start, x_range.stop, y_range.stop, score])
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
    return _filter_by_shape(image, table[:, :4] / map_size.repeat(2), table[:, 4], config)


def propose_selective_search(image: MiningImage, config: MiningConfig) -> ScoredBoxes:
    """Return Selective Search's boxes for `image`, each scored by the number of others that overlap it."""
    size = config.search_size
    path = get_cache_path("proposals", image.digest, size)
    if (stored := read_cache_entry(path)) is None:
        search = create_selective_search()
        search.setBaseImage(resize_image(read_image(image.sample.path), size, size)[..., ::-1].copy())
        check_file_unchanged(image.sample.path, image.digest)
        search.switchToSelectiveSearchFast()
        stored = np.unique(search.process(), axis=0).astype(np.int16).data
        write_cache_entry(path, stored.tobytes())
    corners, sides = torch.tensor(np.frombuffer(stored, np.int16).reshape(-1, 4) / size).float().chunk(2, 1)
    boxes = torch.cat([corners, corners + sides], dim=1)
    overlap_counts = (compute_overlaps(boxes, boxes).iou > config.search_agreement_iou).sum(dim=1)
    return _filter_by_shape(image, boxes, overlap_counts.float(), config)


def create_selective_search() -> Any:
    """Return OpenCV's Selective Search. Raises `KindofError` if its contrib modules are missing."""
    try:
        import cv2

        if thread_count := get_thread_limit():
            cv2.setNumThreads(thread_count)
        return cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    except (ImportError, AttributeError):  # another OpenCV wheel overwrites the same files
        message = "Selective Search needs opencv-contrib-python-headless, and no other OpenCV package"
        raise KindofError(message) from None


class _CocoResult(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat = 1


def read_proposal_file(path: Path, images: Sequence[MiningImage], config: MiningConfig) -> ProposalSource:
    """Return a source for the COCO results in `path`, matched to `images` by COCO id or else by file stem."""
    stored = read_bytes(path, MAX_JSON_BYTES)
    with translate_read_errors(path):
        content = json.loads(stored)
        if not isinstance(content, list):
            raise ValueError("not a COCO results file, which is a list of image_id, bbox and score")
        results = TypeAdapter(list[_CocoResult]).validate_python(content)
    rows_by_id = defaultdict(list)
    for result in results:
        x, y, width, height = result.bbox
        rows_by_id[result.image_id].append([x, y, x + width, y + height, result.score])

    rows_by_image = {}
    images_by_id: dict[str, MiningImage] = {}
    for image in images:
        stem = image.sample.path.stem
        candidates = [stem, stem.lstrip("0") or "0"] if image.sample.id is None else [image.sample.id]
        image_id = next((candidate for candidate in candidates if candidate in rows_by_id), None)
        if image_id is not None:
            other = images_by_id.setdefault(image_id, image)
            if other.digest != image.digest:
                paths = format_truncated_list([other.sample.path, image.sample.path])
                raise KindofError(f"{path}: image_id {image_id} could be {paths}; give them distinct ids")
            rows_by_image[image] = rows_by_id[image_id]
    if not rows_by_image:
        raise KindofError(f"{path}: no image_id matches a training image")
    log.info("%s has proposals for %d of %d training images.", path, len(rows_by_image), len(images))

    def get_proposals(image: MiningImage) -> ScoredBoxes:
        table = torch.tensor(rows_by_image.get(image, [])).reshape(-1, 5)
        ranks = table[:, 4].argsort(stable=True).argsort() + 1.0  # the file's scores may be negative
        return _filter_by_shape(image, (table[:, :4] / image.scale).clamp(0, 1), ranks, config)

    return get_proposals


def get_source_identity(source: str) -> str:
    """Return what determines `source`'s boxes, for cache keys: its name, or the digest of its file."""
    is_file = source not in PROPOSAL_SOURCES and Path(source).is_file()
    return compute_file_digest(Path(source)) if is_file else source


def _filter_by_shape(image: MiningImage, boxes: Tensor, scores: Tensor, config: MiningConfig) -> ScoredBoxes:
    """Return the `boxes` within the area and aspect limits of `config`, each with a confidence of 1."""
    sides = ((boxes[:, 2:] - boxes[:, :2]) * image.scale[:2]).clamp(min=0)
    areas = sides.prod(dim=1)
    keep_mask = (areas >= config.min_area) & (areas <= config.max_area_fraction * image.scale[:2].prod())
    keep_mask &= sides.amax(dim=1) <= config.max_aspect_ratio * sides.amin(dim=1)
    return ScoredBoxes(boxes[keep_mask], scores[keep_mask], torch.ones_like(scores[keep_mask]))
