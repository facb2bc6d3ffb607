"""`--show-mined`: the mined boxes and, where withheld labels allow it, TAPM's error rates and plots."""

import json
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from kindof.config.mining import MiningConfig
from kindof.mining.selection import build_targets, compute_soft_labels
from kindof.mining.structures import MinedBoxes, MiningImage
from kindof.networks.box_ops import compute_overlaps, find_best_match
from kindof.results import Detection, Detections
from kindof.results.image_files import save_image
from kindof.system.filesystem import write_atomically
from kindof.system.progress import log, track_progress
from kindof.taxonomy import OBJECT, normalize_name

_MAX_DRAWN_IMAGES = 200
_MIN_DRAWN_WEIGHT = 0.1  # boxes below it barely affect training, and their labels would cover the image
_THRESHOLDS = (0.05, 0.1, 0.25, 0.5)


def write_boxes(
    mined: MinedBoxes, images: list[MiningImage], classes: list[str], config: MiningConfig, directory: Path
) -> None:
    """Write `mined` to `directory` as predictions whose scores are weights, and draw the first images."""
    directory.mkdir(parents=True, exist_ok=True)
    pairs = enumerate(zip(images, build_targets(mined, images, config), strict=True))
    with write_atomically(directory / "mined.jsonl") as path, path.open("w", encoding="utf-8") as stream:
        for index, (image, targets) in track_progress(pairs, "Drawing mined boxes", len(images)):
            pixel_boxes = (targets.boxes * image.scale).double().round(decimals=1)
            columns = pixel_boxes, targets.weights, targets.classes, targets.known
            boxes = tuple(
                Detection(tuple(box), round(weight, 3), classes[class_index] if known else OBJECT, known)
                for box, weight, class_index, known in zip(*map(Tensor.tolist, columns), strict=True)
            )
            header = str(image.sample.path), image.sample.width, image.sample.height
            print(json.dumps(Detections(*header, boxes).to_dict()), file=stream)
            if index < _MAX_DRAWN_IMAGES:
                visible = tuple(box for box in boxes if box.known or box.score >= _MIN_DRAWN_WEIGHT)
                annotated_image = Detections(*header, visible).draw()
                annotated_image.thumbnail((2000, 2000))
                file_name = f"{index:03}-{image.sample.path.stem[:100]}.jpg"
                save_image(annotated_image, directory / file_name, quality=90)
    log.info("The mined boxes are in %s", directory.absolute())


def has_withheld_labels(images: list[MiningImage], classes: list[str]) -> bool:
    """Return whether `images` label an object that is not of `classes`."""
    labels = {normalize_name(label) for image in images for label in image.sample.labels}
    return bool(labels.difference(map(normalize_name, classes)))


def write_analysis(
    mined: MinedBoxes, images: list[MiningImage], classes: list[str], config: MiningConfig, directory: Path
) -> None:
    """Write FKA, KOR and the plots of `mined`, which are the scored boxes of the held-out `images`."""
    unknown = _match_withheld_labels(mined, images, set(map(normalize_name, classes)))
    scores = compute_soft_labels(mined, config)
    if not (unknown.any() and mined.known.any()) or mined.tail.isnan().any():
        log.info("FKA, KOR and plots need a known box and a proposal on an unknown object in validation.")
        return
    rates = [compute_error_rates(scores, mined.known, unknown, threshold) for threshold in _THRESHOLDS]
    (directory / "error_rates.json").write_text(json.dumps(rates, indent=1) + "\n")
    _plot_reliability(scores, mined.known, unknown).savefig(directory / "reliability.png")
    _plot_decision_plane(mined, unknown).savefig(directory / "decision_plane.png")


def compute_error_rates(scores: Tensor, known: Tensor, unknown: Tensor, threshold: float) -> dict[str, float]:
    """Return in percent FKA (`unknown` rows below `threshold`) and KOR (`known` rows that reach it)."""
    is_flagged = (scores >= threshold).double()
    fka = 100 * (1 - is_flagged[unknown].mean().item())
    return {"threshold": threshold, "fka": fka, "kor": 100 * is_flagged[known].mean().item()}


def _match_withheld_labels(mined: MinedBoxes, images: list[MiningImage], keys: set[str]) -> Tensor:
    """Return a mask of the proposals that match a labelled object whose class is not in `keys`."""
    is_matched = torch.zeros_like(mined.known)
    for image, rows in zip(images, mined.split_by_image(len(images)), strict=True):
        is_withheld = np.array([normalize_name(label) not in keys for label in image.sample.labels], bool)
        boxes = torch.from_numpy(image.sample.boxes[is_withheld & ~image.sample.crowd]).float() / image.scale
        is_matched[rows] = find_best_match(compute_overlaps(mined.boxes[rows], boxes).iou)[0] > 0.5
    return is_matched & ~mined.known


def _plot_reliability(scores: Tensor, known: Tensor, unknown: Tensor) -> Figure:
    bins = torch.where(known | unknown, (10 * scores).long().clamp(max=9), -1)
    masks = [bins == index for index in range(10) if index in bins]
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="unknown score", ylabel="fraction of objects that are unknown")
    axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    unknown_fractions = [unknown[mask].float().mean() for mask in masks]
    axes.plot([scores[mask].mean() for mask in masks], unknown_fractions, "o-", label="measured")
    axes.legend()
    return figure


def _plot_decision_plane(mined: MinedBoxes, unknown: Tensor) -> Figure:
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="alignment with a known prototype", ylabel="tail evidence")
    masks = {"other proposals": ~mined.known & ~unknown, "known": mined.known, "unknown": unknown}
    for (name, mask), color in zip(masks.items(), ("silver", "tab:blue", "tab:orange"), strict=True):
        axes.scatter(mined.alignment[mask], mined.tail[mask], s=8, color=color, alpha=0.6, label=name)
    alignment, tail = np.meshgrid(*[np.linspace(0, 1, 100)] * 2)
    contours = axes.contour(alignment, tail, tail * (1 - alignment), _THRESHOLDS, colors="k", linewidths=0.7)
    axes.clabel(contours)
    figure.legend(loc="outside upper center", ncols=3)
    return figure
