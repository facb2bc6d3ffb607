"""Building and storing the target tables of images, whose columns are named in `views`."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.pretraining import EmbeddingConfig
from kindof.networks import Targets
from kindof.networks.box_ops import compute_area, compute_overlaps, find_best_match
from kindof.networks.transformer.matching import MINED
from kindof.pretraining.views import BOX, CLASS, EMBEDDING_ROW, IGNORED, NO_EMBEDDING, WEIGHT
from kindof.system.progress import log
from kindof.teachers import TeacherBoxes

Tables = dict[int, Tensor]
"""By the image's index."""


def build_rows(boxes: Tensor, classes: Tensor | int, weights: Tensor | int) -> Tensor:
    """Return the rows [n, 7] of `boxes` [n, 4], without embeddings."""
    rows = F.pad(boxes, (0, 3), value=NO_EMBEDDING)
    rows[:, CLASS] = classes
    rows[:, WEIGHT] = weights
    return rows


def build_label_table(labels: Targets) -> Tensor:
    """Return the rows of the objects and the ignore regions of `labels`."""
    return torch.cat([build_rows(labels.boxes, labels.classes, 1), build_rows(labels.ignore, IGNORED, 1)])


def select_embedded_rows(table: Tensor, class_counts: Tensor, config: EmbeddingConfig) -> Tensor:
    """Return the largest box of each class with the lowest `class_counts` [C], then the best mined boxes."""
    sides, order = compute_area(table[:, BOX]).sqrt().sort(descending=True, stable=True)
    rows = table[order[sides >= config.min_side]]
    classes = rows[rows[:, CLASS] >= 0, CLASS].unique().long()
    rarest = classes[class_counts[classes].argsort(stable=True)][: config.labelled_boxes]
    labelled = [rows[rows[:, CLASS] == index][:1] for index in rarest]
    mined = rows[rows[:, CLASS] == MINED]
    mined = mined[mined[:, WEIGHT].argsort(descending=True, stable=True)]
    return torch.cat([*labelled, mined[: config.mined_boxes]])


def link_embeddings(tables: Tables, proposals: Mapping[int, TeacherBoxes], min_iou: float) -> Tensor:
    """Point each row of `tables` at the embedding of the proposal on its object, and return those [R, E]."""
    embeddings = []
    row_count = 0
    for index, image in proposals.items():
        table = tables[index]
        iou, nearest = find_best_match(compute_overlaps(table[:, BOX], image.boxes).iou)
        has_embedding = iou > min_iou
        embeddings.append(image.embeddings[nearest[has_embedding]])
        table[has_embedding, EMBEDDING_ROW] = row_count + torch.arange(float(len(embeddings[-1])))
        row_count += len(embeddings[-1])
    return torch.cat(embeddings) if embeddings else torch.zeros(0, 0)


def pack_tables(tables: Tables) -> dict[str, Tensor]:
    """Return `tables` as three tensors, which a checkpoint saves quickly."""
    rows = torch.cat(list(tables.values()))
    row_counts = torch.tensor([len(table) for table in tables.values()])
    log.info("Mined %d boxes in %d images.", (rows[:, CLASS] == MINED).sum(), len(tables))
    return {"indices": torch.tensor(list(tables)), "row_counts": row_counts, "rows": rows}


def unpack_tables(packed: Mapping[str, Tensor]) -> Tables:
    """Invert `pack_tables`."""
    tables = packed["rows"].split(packed["row_counts"].tolist())
    return dict(zip(packed["indices"].tolist(), tables, strict=True))
