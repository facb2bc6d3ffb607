"""Fit the autoencoder, the densities and the prototypes, and compute every box's novelty scores."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kindof.config.mining import TapmConfig
from kindof.mining.structures import MinedBoxes, MiningImage
from kindof.mining.tapm import autoencoder, densities
from kindof.system.distributed import map_distributed, run_on_main_process
from kindof.system.progress import track_progress

T = TypeVar("T")
MapExtractor = Callable[[MiningImage], Sequence[Tensor]]  # returns [C, H, W] feature maps, shallowest first

_CHUNK_SIZE = 5000  # boxes; limits the memory of the boxes-by-kernels and boxes-by-classes matrices


def add_novelty_scores(
    mined: MinedBoxes,
    images: list[MiningImage],
    extract_maps: MapExtractor,
    config: TapmConfig,
    seed: int,
    fitted_image_count: int | None = None,
) -> MinedBoxes:
    """Return `mined` with its autoencoder scores, if there are a known box and a proposal to fit them to.

    The models are fitted to the first `fitted_image_count` of `images` (by default all), and score all.
    """
    is_fitted = mined.image_index < len(images[:fitted_image_count])
    is_known = mined.known & is_fitted
    is_proposal = ~mined.known & is_fitted
    if not (is_known.any() and is_proposal.any()):
        return mined

    def map_tokens(function: Callable[[Tensor], T], subset: MinedBoxes, description: str) -> list[T]:
        @torch.no_grad()
        def process_image(index: int) -> T:
            feature_maps = extract_maps(images[index])
            boxes = subset.boxes[rows_by_image[index]].to(feature_maps[0].device)
            return function(autoencoder.pool_region_tokens(feature_maps, boxes, config.grid_size).cpu())

        rows_by_image = subset.split_by_image(len(images))
        indices = subset.image_index.unique().tolist()
        return list(track_progress(map_distributed(process_image, indices), description, len(indices)))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        known_rows = _sample_rows(is_known, config.max_samples)
        proposal_rows = _sample_rows(is_proposal, config.max_samples)
        rows = torch.cat([known_rows, proposal_rows]).sort().values
        tokens = torch.cat(map_tokens(Tensor.bfloat16, mined.select_rows(rows), "Sampling boxes"))
        model = run_on_main_process(lambda: fit_autoencoder(tokens, is_known[rows], config))
    outputs = map_tokens(model, mined, "Reconstructing boxes")
    latents, errors = map(torch.cat, zip(*outputs, strict=True))

    knownness, tails = [], []
    for level_errors in errors.double().T.numpy():
        proposal_errors = level_errors[proposal_rows.numpy()]
        bulk = densities.fit_best_density(proposal_errors, config)
        background = densities.fit_pareto_tail(bulk, proposal_errors, config.tail_fraction)
        foreground = densities.fit_best_density(level_errors[known_rows.numpy()], config)
        chunks = np.array_split(level_errors, 1 + len(level_errors) // _CHUNK_SIZE)
        values = [densities.compute_knownness(chunk, foreground, background) for chunk in chunks]
        knownness.append(np.concatenate(values))
        tails.append(background.tail.cdf(level_errors))
    image_sizes = torch.stack([image.scale[:2] for image in images])[mined.image_index]
    sides = ((mined.boxes[:, 2:] - mined.boxes[:, :2]) * image_sizes).prod(dim=1).sqrt()
    levels = autoencoder.assign_levels(sides, config.level_side_lengths, len(tails))
    mean_errors = errors.mean(dim=1)
    classes = torch.cat([image.targets.classes for image in images[:fitted_image_count]])
    centroids = autoencoder.compute_class_prototypes(latents[is_known], classes)
    alignments = [autoencoder.compute_alignment(chunk, centroids) for chunk in latents.split(_CHUNK_SIZE)]
    return mined._replace(
        error=torch.searchsorted(mean_errors[is_proposal].sort().values, mean_errors) / is_proposal.sum(),
        knownness=torch.tensor(np.stack(knownness, axis=1)).float()[range(len(levels)), levels],
        tail=torch.tensor(densities.compute_noisy_or(np.stack(tails, axis=1))).float(),
        alignment=torch.cat(alignments),
    )


def fit_autoencoder(tokens: Tensor, known: Tensor, config: TapmConfig) -> autoencoder.CrossLevelAutoencoder:
    """Train an autoencoder on `tokens` [N, L, P, C], with a reconstruction loss on `known` boxes only."""
    known_rows = known.nonzero()[:, 0]
    proposal_rows = (~known).nonzero()[:, 0]
    model = autoencoder.CrossLevelAutoencoder(tokens[known_rows[: config.standardization_samples]], config)
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, fused=True)
    step_count = min(config.max_steps, 1 + config.epochs * len(known_rows) // config.batch)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    prototype = None
    for _ in track_progress(range(step_count), "Training the autoencoder", step_count):
        known_batch = known_rows[torch.randint(len(known_rows), (config.batch,))]
        proposal_batch = proposal_rows[torch.randint(len(proposal_rows), (config.batch // 2,))]
        batch = torch.cat([known_batch, proposal_batch])
        latents, errors = model(tokens[batch].float())
        prototype = autoencoder.update_prototype(prototype, latents[: config.batch], config.momentum)
        reconstruction_loss = errors[: config.batch].mean()
        contrast = autoencoder.compute_contrastive_loss(latents, known[batch], prototype, config.margin)
        (reconstruction_loss + config.contrastive_weight * contrast).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def _sample_rows(mask: Tensor, max_count: int) -> Tensor:
    rows = mask.nonzero()[:, 0]
    return rows[torch.randperm(len(rows))[:max_count]]
