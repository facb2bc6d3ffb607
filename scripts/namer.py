"""Distill a teacher's labels of boxes into a namer for one backbone.

    python scripts/namer.py DATA LABELS --out FILE --model M

LABELS is the output of `scripts/teacher.py` for DATA, and M is a strict model on the backbone. The labels of
DATA are not used.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import cyclopts
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save
from sklearn.cluster import MiniBatchKMeans
from torch import Tensor

from kindof.config import ModelSpec
from kindof.heads.namer import Namer
from kindof.model.files import find_model
from kindof.networks import Proposals, Targets
from kindof.networks.build import build_network
from kindof.networks.decoder_network import DecoderNetwork
from kindof.system.progress import track_progress
from kindof.taxonomy import load_wordnet
from kindof.training.inputs import FeatureCache, TrainingData, View, plan_views, read_training_data

MAX_SENSES = 1024
HIDDEN_WIDTH = 192
CENTROID_COUNT = 256
TEMPERATURE = 0.7
EPOCHS = 4
BATCH_SIZE = 256
LEARNING_RATE = 2e-3
DROPOUT = 0.4
MAX_MOSAIC_TILES = 16
BOX_JITTER = 0.05  # standard deviation, relative to a box's size
TOKEN_JITTER = 0.15  # the same, for the position of the token that proposes the box
IN_DOMAIN_RANGE = (0.15, 0.25)  # microscopy scores below 0.16, and 99% of COCO above 0.25


def jitter_proposals(boxes: Tensor, grid_size: int) -> Proposals:
    """Return a batch of one image's proposals near `boxes` [N, 4], which are relative xyxy."""
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = boxes[:, 2:] - boxes[:, :2]
    x, y = (torch.normal(centers, TOKEN_JITTER * sizes) * grid_size).long().clamp(0, grid_size - 1).T
    jittered = torch.normal(boxes, BOX_JITTER * sizes.repeat(1, 2)).clamp(0, 1)
    valid = torch.ones(1, len(boxes), dtype=torch.bool)
    return Proposals(jittered[None], {}, valid, (y * grid_size + x)[None])


@torch.no_grad()
def embed_boxes(
    data: TrainingData, spec: ModelSpec, image_indices: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return embeddings [M, D] of `boxes` [N, 4] in images and mosaics, and the box index [M] of each."""
    recipe = spec.recipe
    no_classes = torch.zeros(0, dtype=torch.bool)
    targets = {}
    for index, example in enumerate(data.all_examples):
        indices = (image_indices == index).nonzero()[:, 0]  # stored as classes, to follow boxes into mosaics
        targets[example] = Targets(
            boxes[indices], indices, indices < 0, indices.float(), boxes[:0], no_classes
        )
    planned_views = plan_views(data.training[0], recipe.mosaics, recipe.seed, recipe.inputs)
    views = [View.from_example(example) for example in data.all_examples]
    views += [view for view in planned_views if 1 < len(view.tiles) <= MAX_MOSAIC_TILES]
    cache = FeatureCache(spec.backbone, spec.preprocessing.size, "cpu", budget_gb=20)
    cache.prepare(views)

    network = cast(DecoderNetwork, build_network(spec.backbone, recipe)).eval()  # pooling has no weights
    grid_size = spec.preprocessing.size // spec.backbone.patch
    image_embeddings = torch.zeros(len(targets), network.layout.image_width)
    all_embeddings = []
    all_indices = []
    for view in track_progress(views, "Pooling", len(views)):
        view_targets = view.transform_targets(targets, cache.size, recipe.inputs)
        is_full_image = len(view.tiles) == 1
        repeat_count = 2 if is_full_image else 1
        indices = view_targets.classes.repeat(repeat_count)
        if not len(indices):
            continue
        proposals = jitter_proposals(view_targets.boxes.repeat(repeat_count, 1), grid_size)
        queries = network.embed_proposals(cache.load([view], torch.float32), proposals)
        if is_full_image:
            image_embeddings[image_indices[indices[0]]] = queries.image_embedding[0, 0]
        # A box in a mosaic gets the image embedding of its source image.
        parts = [queries.region_embedding[0], image_embeddings[image_indices[indices]]]
        all_embeddings.append(torch.cat(parts, dim=1).half())
        all_indices.append(indices)
    return torch.cat(all_embeddings), torch.cat(all_indices)


def merge_rare_senses(senses: Sequence[str], frequencies: Sequence[float]) -> list[str]:
    """Return each sense's replacement, merging rare senses into their parents down to `MAX_SENSES`."""
    wordnet = load_wordnet()
    min_frequency = 0.1 / MAX_SENSES
    nodes = {ancestor for sense in senses for ancestor in wordnet.get_ancestors(sense)}
    bottom_up = sorted(nodes, key=lambda sense: (-len(wordnet.get_ancestors(sense)), sense))
    while True:
        totals = defaultdict(float, zip(senses, frequencies, strict=True))
        merged_into = {}
        for sense in bottom_up:
            if totals[sense] < min_frequency and wordnet.get_parents(sense):
                merged_into[sense] = wordnet.get_parents(sense)[0]
                totals[merged_into[sense]] += totals[sense]
        if len(nodes) - len(merged_into) <= MAX_SENSES:
            break
        min_frequency *= 1.05
    for sense in reversed(bottom_up):
        merged_into[sense] = merged_into[merged_into[sense]] if sense in merged_into else sense
    return [merged_into[sense] for sense in senses]


def compute_soft_labels(labels: dict[str, Tensor], senses: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Return the teacher's probabilities [N, K] over the merged senses, and those K senses."""

    def compute_probabilities(pre_logits: Tensor) -> Tensor:
        return (F.linear(pre_logits.float(), labels["weight"], labels["bias"]) / TEMPERATURE).softmax(dim=1)

    chunks = labels["seen"].split(1024)
    totals = sum((compute_probabilities(chunk).sum(dim=0) for chunk in chunks), torch.zeros(len(senses)))
    merged = merge_rare_senses(senses, (totals / len(labels["seen"])).tolist())
    column_by_sense = {sense: column for column, sense in enumerate(sorted(set(merged)))}
    columns = torch.tensor([column_by_sense[sense] for sense in merged])
    soft_labels = [
        torch.zeros(len(chunk), len(column_by_sense)).index_add(1, columns, compute_probabilities(chunk))
        for chunk in chunks
    ]
    return torch.cat(soft_labels), list(column_by_sense)


def train_namer(embeddings: Tensor, box_indices: Tensor, soft_labels: Tensor) -> Namer:
    sample = embeddings[torch.randperm(len(box_indices))[:20_000]].float()
    mean = sample.mean(dim=0)
    deviation = sample.std(dim=0) + 0.1
    width = embeddings.shape[1]
    namer = Namer(width, HIDDEN_WIDTH, soft_labels.shape[1], (CENTROID_COUNT, width // 4))
    step_count = EPOCHS * len(box_indices) // BATCH_SIZE
    optimizer = torch.optim.AdamW(namer.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count)
    batches = torch.randint(len(box_indices), (step_count, BATCH_SIZE))
    for batch in track_progress(batches, "Distilling", step_count):
        logits = namer.compute_logits(F.dropout((embeddings[batch] - mean) / deviation, DROPOUT))
        F.cross_entropy(logits, soft_labels[box_indices[batch]]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    # Fold the standardization into the first layer.
    namer.requires_grad_(False)
    namer.hidden.weight.div_(deviation)
    namer.hidden.bias.sub_(namer.hidden.weight @ mean)
    image_embeddings = F.normalize(sample[:, -namer.landmarks.shape[1] :])
    centroids = MiniBatchKMeans(CENTROID_COUNT, random_state=0).fit(image_embeddings).cluster_centers_
    namer.landmarks.copy_(F.normalize(torch.from_numpy(centroids)))
    namer.familiar.copy_(torch.tensor(IN_DOMAIN_RANGE))
    return namer


def main(data: Path, labels: Path, *, out: Path, model: str) -> None:
    torch.manual_seed(0)
    spec = ModelSpec.load(find_model(model))
    if spec.recipe.has_query_decoder:
        raise SystemExit(f"--model {model} is a transformer model, whose namer comes from `kindof pretrain`")
    tensors = load_file(labels)
    with safe_open(labels, "pt") as file:
        metadata = file.metadata()
    soft_labels, senses = compute_soft_labels(tensors, metadata["senses"].split())
    embeddings, box_indices = embed_boxes(read_training_data([data]), spec, tensors["image"], tensors["box"])
    namer = train_namer(embeddings, box_indices, soft_labels)
    metadata |= {"senses": " ".join(senses), "backbone": spec.backbone.id}
    out.write_bytes(save({name: tensor.half() for name, tensor in namer.state_dict().items()}, metadata))


if __name__ == "__main__":
    cyclopts.run(main)
