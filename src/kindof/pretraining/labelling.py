"""Mined boxes for pretraining: the teachers label some images, and the network itself labels the others.

Images are identified by their index in `TrainingData.training_examples`, and have the tables of `views`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.inference.detector import Detector
from kindof.networks import Queries
from kindof.networks.box_ops import compute_overlaps, find_best_match
from kindof.networks.transformer.matching import MINED
from kindof.pretraining import views
from kindof.pretraining.source import BackboneSource
from kindof.pretraining.tables import (
    Tables,
    build_label_table,
    build_rows,
    link_embeddings,
    pack_tables,
    select_embedded_rows,
)
from kindof.pretraining.trainer import Pretrainer
from kindof.pretraining.views import BOX, EMBEDDING_ROW, WEIGHT
from kindof.system import distributed
from kindof.system.progress import log, track_progress
from kindof.teachers import TeacherBoxes, Teachers, fusion
from kindof.teachers.proposer import select_detections
from kindof.teachers.structures import DetectorBoxes
from kindof.training.inputs import TrainingData, View, build_image_targets

R = TypeVar("R")
_SCORE_OFFSET = 1e-3  # bounds a logarithm


class Labeller:
    """Labels `data` for `trainer`. Without `detector`, the network in training proposes the boxes."""

    def __init__(
        self, trainer: Pretrainer, data: TrainingData, teachers: Teachers | None, detector: Detector | None
    ) -> None:
        self._trainer = trainer
        self._data = data
        self._teachers = teachers
        self._detector = detector
        self._config = trainer.config
        self._teacher_config = trainer.spec.recipe.mining.teachers
        self._source = BackboneSource(
            trainer.student.backbone, trainer.spec.preprocessing.size, trainer.device
        )
        self._examples = data.training_examples
        self._labels = [build_image_targets(example, trainer.spec.classes) for example in self._examples]
        tables = (table.numpy() for table in self.build_label_tables().values())
        data_sets = [list(islice(tables, len(examples))) for examples in data.training]
        self._order = views.sample_image_order(data_sets, self._config.augmentation, trainer.spec.recipe.seed)

    def build_label_tables(self) -> Tables:
        """Return the tables of all images, without mined boxes."""
        return dict(enumerate(map(build_label_table, self._labels)))

    def build_pools(self, tables: Tables, use_all_images: bool) -> list[views.ImagePool]:
        """Return the pools of the labelled images that have `tables`.

        `use_all_images` adds the unlabelled images that have one, and the labelled images that have none.
        """
        images = {}
        for index, (example, labels) in enumerate(zip(self._examples, self._labels, strict=True)):
            conditions = index in tables, bool(example.labelled_keys)
            if any(conditions) if use_all_images else all(conditions):
                table = tables[index] if index in tables else build_label_table(labels)
                path = example.sample.path
                images[example] = views.TrainingImage(
                    path, table.numpy(), labels.labelled.numpy(), index in tables
                )
        labelled = [
            [images[example] for example in examples if example in images and example.labelled_keys]
            for examples in self._data.training
        ]
        unlabelled = [image for example, image in images.items() if not example.labelled_keys]
        return views.build_pools(labelled, unlabelled, self._config.augmentation)

    def label_with_teachers(self) -> dict[str, Tensor]:
        """Label as many images as `teacher_fraction` allows.

        Returns their packed tables, the `embeddings` [R, E] that those index, and the `reference` weights.
        """
        fraction = self._config.teacher_fraction
        teachers = self._teachers
        proposals: dict[int, TeacherBoxes] = {}
        if teachers is None:
            tables, reference = self._mine_with_detector(fraction)
        elif self._config.proposals == "detector":
            embedding_fraction = fraction * self._config.embedding.teacher_share
            tables, reference = self._mine_with_detector(fraction - embedding_fraction)
            proposals = self._embed_selected_boxes(teachers, tables, embedding_fraction)
        else:
            propose = partial(self._run_teachers, teachers, self._detect_boxes)
            proposals = self._map_images(propose, self._order, fraction, self._config.teacher_image_cost)
            labels = [self._labels[index] for index in proposals]
            fusion_config = self._teacher_config.fusion
            weights = fusion.fuse_boxes(list(proposals.values()), labels, teachers.vocabulary, fusion_config)
            tables, reference = self._build_mined_tables(proposals, weights)
        embeddings = link_embeddings(tables, proposals, self._teacher_config.same_object_iou)
        return pack_tables(tables) | {"embeddings": embeddings, "reference": reference}

    def label_with_network(self, teacher_tables: Tables, reference: Tensor) -> dict[str, Tensor]:
        """Return `teacher_tables`, packed, with as many other images as `self_training` allows.

        The network ranks the new boxes, and their weights take the distribution of `reference`. In unlabelled
        images, its confident detections of known classes are added as objects without a class.
        """
        config = self._config.self_training
        fusion_config = self._teacher_config.fusion
        indices = [index for index in teacher_tables if not self._examples[index].labelled_keys]
        indices += [index for index in self._order if index not in teacher_tables]
        outputs = self._map_images(self._self_label, indices, config.budget_fraction, config.image_cost)
        scores = [_pad_top_values(mined.scores, config.boxes) for mined, _ in outputs.values()]
        weights = match_distribution(torch.stack(scores), reference) if scores else torch.zeros(0)
        tables = dict(teacher_tables)
        for (index, (mined, known_rows)), image_weights in zip(outputs.items(), weights, strict=True):
            rows = build_rows(mined.boxes, MINED, image_weights[: len(mined.boxes)])
            if index in teacher_tables:
                rows = teacher_tables[index].clone()
                iou, nearest = find_best_match(compute_overlaps(known_rows[:, BOX], rows[:, BOX]).iou)
                is_same = iou > self._teacher_config.same_object_iou
                known_rows[is_same, EMBEDDING_ROW] = rows[nearest[is_same], EMBEDDING_ROW]
                rows[:, WEIGHT] *= fusion.compute_discount(rows[:, BOX], known_rows[:, BOX], fusion_config)
            tables[index] = self._build_table(index, torch.cat([known_rows, rows]))
        if len(tables) < len(self._examples):
            message = "The budget allows mining in %d of the %d images; the others supply only their labels."
            log.warning(message, len(tables), len(self._examples))
        return pack_tables(tables)

    def _mine_with_detector(self, fraction: float) -> tuple[Tables, Tensor]:
        cost = self._config.self_training.image_cost
        detections = self._map_images(self._detect_boxes, self._order, fraction, cost)
        boxes = [image.boxes for image in detections.values()]
        logits = [(image.scores + _SCORE_OFFSET).log() for image in detections.values()]
        labels = [self._labels[index] for index in detections]
        weights = fusion.calibrate_weights(boxes, logits, labels, self._teacher_config.fusion)
        return self._build_mined_tables(detections, weights)

    def _build_mined_tables(
        self, proposals: Mapping[int, TeacherBoxes | DetectorBoxes], weights: Sequence[Tensor]
    ) -> tuple[Tables, Tensor]:
        """Return the tables of `proposals`, and the highest `weights` of each labelled image."""
        tables = {}
        reference = []
        for (index, image), image_weights in zip(proposals.items(), weights, strict=True):
            tables[index] = self._build_table(index, build_rows(image.boxes, MINED, image_weights))
            if self._examples[index].labelled_keys:
                reference.append(_pad_top_values(image_weights, self._config.self_training.boxes))
        return tables, torch.cat(reference)

    def _embed_selected_boxes(
        self, teachers: Teachers, tables: Tables, fraction: float
    ) -> dict[int, TeacherBoxes]:
        config = self._config.embedding
        class_counts = torch.cat([labels.classes for labels in self._labels]).bincount()

        def select_boxes(indices: list[int]) -> list[DetectorBoxes]:
            rows = [select_embedded_rows(tables[index], class_counts, config) for index in indices]
            return [DetectorBoxes(image[:, BOX], image[:, WEIGHT]) for image in rows]

        embed = partial(self._run_teachers, teachers, select_boxes)
        return self._map_images(embed, list(tables), fraction, config.image_cost)

    def _build_table(self, index: int, mined_rows: Tensor) -> Tensor:
        """Return the labels of the image at `index`, followed by the best of `mined_rows`."""
        rows = mined_rows[mined_rows[:, WEIGHT].argsort(descending=True, stable=True)]
        rows = rows[rows[:, WEIGHT] > self._teacher_config.fusion.min_weight]
        return torch.cat([build_label_table(self._labels[index]), rows[: self._config.mined_per_image]])

    def _map_images(
        self, function: Callable[[list[int]], list[R]], indices: list[int], fraction: float, cost: float
    ) -> dict[int, R]:
        """Apply `function` to batches of `indices`, within `fraction` of the budget at `cost` views each."""
        if self._config.views:
            indices = indices[: max(1, int(fraction * self._config.views / cost))]
        description = "Labelling"
        deadline = float("inf")
        if self._config.budget_seconds:
            max_seconds = fraction * self._config.budget_seconds
            description += f" (stops after {timedelta(seconds=round(max_seconds))})"
            deadline = time.monotonic() + max_seconds
        round_size = self._trainer.profile.labelling_batch * distributed.get_world_size()

        def process_shard(start: int) -> tuple[dict[int, R], bool]:
            shard = indices[start : start + round_size][distributed.get_shard_slice()]
            outputs = function(shard) if shard else []
            return dict(zip(shard, outputs, strict=True)), time.monotonic() > deadline

        results: dict[int, R] = {}
        starts = range(0, len(indices), round_size)
        for start in track_progress(starts, description, len(starts)):
            shards = distributed.gather_results(partial(process_shard, start))
            for outputs, _ in shards:
                results |= outputs
            if any(is_late for _, is_late in shards):
                break
        log.info("Labelled %d images.", len(results))
        return {index: results[index] for index in indices[: len(results)]}

    @torch.no_grad()
    def _run_network(self, indices: Sequence[int]) -> tuple[Queries, Tensor]:
        """Return the queries of the images at `indices`, and their top class scores [B, Q]."""
        model = self._trainer.student.model
        image_views = [View.from_example(self._examples[index]) for index in indices]
        with self._trainer.autocast(), torch.compiler.set_stance("force_eager"):
            queries = model.network(self._source.load(image_views, torch.float32))
            log_scores = model.head(queries).log_scores[..., : model.head.classes]
        return queries.without_embeddings().to(torch.device("cpu")), log_scores.amax(dim=-1).exp().cpu()

    def _detect_boxes(self, indices: list[int]) -> list[DetectorBoxes]:
        config = self._teacher_config
        if self._detector is None:
            queries, _ = self._run_network(indices)
            images = list(zip(queries.boxes, queries.scores["log_quality"].exp(), strict=True))
        else:
            images = []
            for index in indices:
                image = self._examples[index].load_image()
                detections = self._detector.predict(image, threshold=0)
                boxes = torch.tensor([detection.box for detection in detections]).reshape(-1, 4)
                scores = torch.tensor([detection.score for detection in detections])
                images.append((boxes / torch.tensor(image.size * 2), scores))
        return [select_detections(*image, config.nms_iou, config.detector_boxes) for image in images]

    def _run_teachers(
        self, teachers: Teachers, get_boxes: Callable[[list[int]], list[DetectorBoxes]], indices: list[int]
    ) -> list[TeacherBoxes]:
        paths = [self._examples[index].sample.path for index in indices]
        digests = [self._examples[index].digest for index in indices]
        return teachers.propose_boxes(paths, digests, get_boxes(indices))

    def _self_label(self, indices: list[int]) -> list[tuple[DetectorBoxes, Tensor]]:
        """Return each image's best unlabelled boxes, and rows for its known objects if it has no labels."""
        config = self._config.self_training
        queries, class_scores = self._run_network(indices)
        results = []
        for position, index in enumerate(indices):
            boxes = queries.boxes[position]
            quality = queries.scores["log_quality"][position].exp()
            known_scores = quality * class_scores[position] * (not self._examples[index].labelled_keys)
            known = select_detections(boxes, known_scores, config.known_nms_iou, config.known_boxes)
            known_weights = ((known.scores - config.known_score_offset) / config.known_score_ramp).clamp(
                max=1
            )
            known_rows = build_rows(known.boxes, MINED, known_weights)[
                known_weights > config.min_known_weight
            ]

            boxes, scores = select_detections(boxes, quality, config.nms_iou, config.candidates)
            occupied = torch.cat([self._labels[index].boxes, self._labels[index].ignore, known_rows[:, BOX]])
            discount = fusion.compute_discount(boxes, occupied, self._teacher_config.fusion)
            scores = scores * (discount > 0) * (1 - config.discount_strength * (1 - discount))
            results.append((select_detections(boxes, scores, 1, config.boxes), known_rows))
        return results


def match_distribution(scores: Tensor, reference: Tensor) -> Tensor:
    """Replace each of `scores` by the value of `reference` [n] at the same quantile. A score of 0 stays."""
    ranks = scores.flatten().argsort(stable=True).argsort()
    values = reference.sort().values[ranks * len(reference) // len(ranks)]
    return values.view_as(scores) * (scores > 0)


def _pad_top_values(values: Tensor, count: int) -> Tensor:
    return F.pad(values, (0, count)).topk(count).values
