"""Replaces the distilled semantic embeddings of the best queries by SigLIP 2's own, of their crops."""

import numpy as np
from PIL import Image

from kindof.errors import KindofError
from kindof.portable.box_ops import Floats, box_iou, non_max_suppression
from kindof.portable.outputs import GraphOutputs
from kindof.portable.postprocess_config import PostprocessConfig
from kindof.semantics import embed_boxes, siglip

MAX_CROPS = 100
_PURPOSE = "--crops"


def check_crop_count(crop_count: int) -> None:
    """Raise `KindofError` unless `crop_count` is from 0 to `MAX_CROPS`."""
    if not 0 <= crop_count <= MAX_CROPS:
        raise KindofError(f"--crops must be from 0 to {MAX_CROPS}, not {crop_count}")


def load_crop_encoder(thread_count: int | None) -> None:
    """Load SigLIP 2 and limit the process's PyTorch threads. Raise `KindofError` if it is unavailable."""
    siglip.load_image_encoder(_PURPOSE)
    if thread_count:
        import torch

        torch.set_num_threads(thread_count)


def replace_semantics(
    image: Image.Image, outputs: GraphOutputs[Floats], crop_count: int, config: PostprocessConfig
) -> GraphOutputs[Floats]:
    """Return `outputs` of `image` with the embeddings of the crops of at most `crop_count` distinct boxes.

    A query that duplicates one of those boxes gets its embedding, so that the two cannot disagree.
    """
    scores = outputs.known + outputs.unknown
    is_duplicate = box_iou(outputs.boxes, outputs.boxes) > config.ranking.same_box_iou
    queries = non_max_suppression(scores, is_duplicate.__getitem__, crop_count)
    queries = queries[scores[queries] >= config.semantics.min_query_score]
    boxes = outputs.boxes[queries].clip(0, 1) * np.tile(image.size, 2)
    semantics = outputs.semantics.copy()
    for query, embedding in reversed(list(zip(queries, embed_boxes(image, boxes, _PURPOSE), strict=True))):
        semantics[is_duplicate[query]] = embedding  # the best box is written last
    return outputs._replace(semantics=semantics)
