"""The proposal source `sam`: the teachers' boxes, fused with the detector's own."""

from collections.abc import Sequence

from kindof.config.teachers import TeachersConfig
from kindof.mining.sources import ProposalSource, ScoredBoxes
from kindof.mining.structures import MiningImage
from kindof.system.distributed import map_distributed
from kindof.system.progress import track_progress
from kindof.teachers import TeacherBoxes, Teachers
from kindof.teachers.fusion import fuse_boxes
from kindof.teachers.proposer import select_detections


def build_teacher_source(
    images: Sequence[MiningImage],
    detector: ProposalSource,
    teachers: Teachers,
    config: TeachersConfig,
    batch_size: int,
) -> ProposalSource:
    """Run `teachers` on all `images`, since the fusion is fitted to them, and return the fused boxes."""

    def propose_batch(start: int) -> list[TeacherBoxes]:
        batch = images[start : start + batch_size]
        detections = [
            select_detections(boxes, scores, config.nms_iou, config.detector_boxes)
            for boxes, scores, _ in map(detector, batch)
        ]
        paths = [image.sample.path for image in batch]
        return teachers.propose_boxes(paths, [image.digest for image in batch], detections)

    starts = range(0, len(images), batch_size)
    batches = track_progress(map_distributed(propose_batch, starts), "Running the teachers", len(starts))
    proposals = [image for batch in batches for image in batch]
    weights = fuse_boxes(proposals, [image.targets for image in images], teachers.vocabulary, config.fusion)
    fused = {}
    for image, teacher_boxes, image_weights in zip(images, proposals, weights, strict=True):
        confidence = image_weights * (image_weights > config.fusion.min_weight)
        fused[image] = ScoredBoxes(teacher_boxes.boxes, image_weights, confidence)
    return fused.__getitem__
