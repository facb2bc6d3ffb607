"""`Teachers`: runs SAM and SigLIP on batches of images, together with a detector's boxes."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torchvision.ops import nms

from kindof.config import BackboneSpec
from kindof.config.teachers import TeachersConfig
from kindof.errors import KindofError
from kindof.networks.box_ops import compute_overlaps, find_best_match
from kindof.portable.image_io import read_image, resize_image
from kindof.system.cache import compute_cache_key, compute_source_digest
from kindof.system.concurrency import map_threaded
from kindof.system.filesystem import check_file_unchanged
from kindof.teachers import cache
from kindof.teachers.loading import resolve_teacher
from kindof.teachers.sam import Sam
from kindof.teachers.siglip import Siglip, crop_regions
from kindof.teachers.structures import DetectorBoxes, TeacherBoxes
from kindof.teachers.vocabulary import Vocabulary

_THREAD_COUNT = 4
_SCORE_OFFSET = 0.04  # keeps a box that the detector missed in the ranking
_FULL_MASK_LOGIT = 10
# Typical values of SAM's columns, for a box that has no mask.
_DETECTOR_ONLY_COLUMNS = {"mask_iou": 0.8, "stability": 0.9, "fill": 0.6, "level": 1, "votes": 1}


class Teachers:
    """The teachers of `config` on `device`. The model that holds `backbone` may supply the vocabulary.

    Without `use_sam`, the boxes are only the detector's, and SigLIP embeds their unmasked crops.

    Raises:
        KindofError: A teacher cannot be downloaded or read, or SigLIP has no matching vocabulary.
    """

    def __init__(
        self, config: TeachersConfig, backbone: BackboneSpec, device: torch.device, use_sam: bool = True
    ) -> None:
        self.vocabulary = Vocabulary.load(backbone, config.vocabulary) if config.siglip else None
        self._config = config
        self._device = device
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        sam = resolve_teacher(config.sam, "or use --proposals detector") if use_sam else None
        advice = "or set mining.teachers.siglip to none"
        siglip = resolve_teacher(config.siglip, advice) if config.siglip else None
        self._sam = Sam(sam.directory, config, device, dtype) if sam else None
        self._siglip = Siglip(siglip.directory, device, dtype) if siglip else None
        if self._siglip and self.vocabulary and self.vocabulary.embeddings.shape[1] != self._siglip.width:
            raise KindofError(f"the text vocabulary is not from mining.teachers.siglip={config.siglip!r}")
        revisions = [source and source.revision for source in (sam, siglip)]
        settings = config.model_dump(exclude={"sam", "siglip", "vocabulary", "fusion"})
        self.cache_key = compute_cache_key(revisions, settings, dtype, compute_source_digest("teachers"))

    def propose_boxes(
        self, paths: Sequence[Path], digests: Sequence[str], detections: Sequence[DetectorBoxes]
    ) -> list[TeacherBoxes]:
        """Return the boxes of one batch of images, on the CPU. Cached images are not read.

        Args:
            paths: The image files.
            digests: Their digests.
            detections: The detector's boxes in each image, on the CPU.

        Raises:
            KindofError: An image cannot be read, or no longer has its digest.
        """
        pairs = zip(digests, detections, strict=True)
        entry_paths = [cache.get_entry_path(self.cache_key, digest, boxes) for digest, boxes in pairs]
        results = {
            index: entry for index, path in enumerate(entry_paths) if (entry := cache.read_entry(path))
        }
        missing = [index for index in range(len(paths)) if index not in results]

        def load_square(index: int) -> tuple[Tensor, float]:
            image = read_image(paths[index])
            check_file_unchanged(paths[index], digests[index])
            pixels = resize_image(image, self._config.size, self._config.size)
            return torch.from_numpy(pixels), image.width / image.height

        if missing:
            squares, aspects = zip(*map_threaded(load_square, missing, _THREAD_COUNT), strict=True)
            outputs = self._run_models(torch.stack(squares), aspects, [detections[i] for i in missing])
            for index, boxes in zip(missing, outputs, strict=True):
                results[index] = boxes
                cache.write_entry(entry_paths[index], boxes)
        return [results[index] for index in range(len(paths))]

    @torch.no_grad()
    def _run_models(
        self, pixels: Tensor, aspects: Sequence[float], detections: Sequence[DetectorBoxes]
    ) -> list[TeacherBoxes]:
        pixels = pixels.to(self._device)
        detections = [DetectorBoxes(*(column.to(self._device) for column in boxes)) for boxes in detections]
        if self._sam:
            pairs = zip(
                self._sam.propose_boxes(pixels, [boxes for boxes, _ in detections]), detections, strict=True
            )
            proposals = [merge_boxes(*sam, boxes, self._config) for sam, boxes in pairs]
        else:
            proposals = [_convert_detections(boxes, mask_side=1) for boxes in detections]
        results = [boxes for boxes, _ in proposals]
        if self._siglip:
            crops = [
                crop_regions(image, aspect, boxes.boxes, masks, self._config)
                for image, aspect, (boxes, masks) in zip(pixels, aspects, proposals, strict=True)
            ]
            embeddings = self._siglip.embed_crops(torch.cat(crops)).half().split(list(map(len, crops)))
            results = [
                boxes._replace(embeddings=rows) for boxes, rows in zip(results, embeddings, strict=True)
            ]
        return [TeacherBoxes(*(column.cpu().clone() for column in boxes)) for boxes in results]


def select_detections(boxes: Tensor, scores: Tensor, iou_threshold: float, count: int) -> DetectorBoxes:
    """Return the best `count` of `boxes` [N, 4] after NMS, on the CPU, without those that score 0."""
    boxes = boxes.float().cpu().clamp(0, 1)
    scores = scores.float().cpu()
    index = nms(boxes, scores, iou_threshold)[:count]
    index = index[scores[index] > 0]
    return DetectorBoxes(boxes[index], scores[index])


def merge_boxes(
    sam: TeacherBoxes, masks: Tensor, detections: DetectorBoxes, config: TeachersConfig
) -> tuple[TeacherBoxes, Tensor]:
    """Return the best of `sam`'s boxes and of the `detections` that SAM missed, and their mask logits."""
    iou = compute_overlaps(sam.boxes, detections.boxes).iou
    agreement = ((iou - config.agreement_iou) / config.agreement_ramp).clamp(0, 1)
    sam = sam._replace(detector_score=find_best_match(agreement * detections.scores)[0])
    is_missed = find_best_match(iou.T)[0] < config.same_object_iou
    missed_detections = DetectorBoxes(detections.boxes[is_missed], detections.scores[is_missed])
    missed, missed_masks = _convert_detections(missed_detections, masks.shape[-1])
    merged = TeacherBoxes(*map(torch.cat, zip(sam, missed, strict=True)))
    masks = torch.cat([masks, missed_masks.to(masks.dtype)])
    sam_scores = (sam.mask_iou * sam.stability).square()
    scores = torch.cat([sam_scores, config.detector_only_score * missed.is_detector_only])
    scores = scores * (merged.detector_score + _SCORE_OFFSET).sqrt()
    index = nms(merged.boxes, scores, config.nms_iou)[: config.merged_boxes]
    return merged.select_rows(index), masks[index]


def _convert_detections(detections: DetectorBoxes, mask_side: int) -> tuple[TeacherBoxes, Tensor]:
    """Return `detections` as boxes that SAM did not find, and mask logits that cover the image."""
    ones = torch.ones_like(detections.scores)
    boxes = TeacherBoxes(
        boxes=detections.boxes,
        detector_score=detections.scores,
        is_detector_only=ones,
        embeddings=ones[:, None][:, :0],
        **{name: value * ones for name, value in _DETECTOR_ONLY_COLUMNS.items()},
    )
    return boxes, ones.new_full((len(ones), mask_side, mask_side), _FULL_MASK_LOGIT)
