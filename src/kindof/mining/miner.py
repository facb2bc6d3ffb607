"""`Miner`: runs a network and a proposal source over the training images, and caches the mined boxes."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import load, save
from torch import Tensor

from kindof.config import ModelSpec
from kindof.config.mining import PROPOSAL_SOURCES
from kindof.errors import KindofError
from kindof.mining import selection, sources
from kindof.mining.structures import MinedBoxes, MiningImage
from kindof.mining.tapm.scoring import add_novelty_scores
from kindof.mining.teacher_source import build_teacher_source
from kindof.networks import Network, Targets
from kindof.system.cache import compute_source_digest, get_cache_path, read_cache_entry, write_cache_entry
from kindof.system.distributed import run_on_main_process
from kindof.system.progress import log
from kindof.teachers import Teachers

T = TypeVar("T")


class Miner:
    """Mines `images` with `network`, run in `dtype`. `input_key` is part of the cache key.

    `exemplar_images` label the classes of previous tasks, which then have prototypes too.
    """

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        images: list[MiningImage],
        input_key: object,
        dtype: torch.dtype,
        exemplar_images: Sequence[MiningImage] = (),
    ) -> None:
        self.images = images
        self._exemplar_images = list(exemplar_images)
        self._network = network
        self._spec = spec
        self._config = spec.recipe.mining
        self._input_key = input_key
        self._dtype = dtype

    def check_source(self) -> None:
        """Raise `KindofError` if the proposal source is unavailable, so that a run fails before it trains."""
        assert self._source is not None
        assert self._config.proposals != "sam" or self._teachers is not None

    def mine_boxes(self) -> MinedBoxes:
        """Return the selected proposals with their novelty scores, from the cache if possible."""
        path = self._compute_cache_path()
        if stored := run_on_main_process(lambda: bytes(read_cache_entry(path) or b"")):
            return MinedBoxes(**load(stored))
        source = self._add_teachers(self._source, self.images)
        mined = self._score_novelty(selection.select_boxes(self.images, source, self._config))
        run_on_main_process(lambda: write_cache_entry(path, save(mined._asdict())))
        return mined

    def mine_self_training(self, previous: MinedBoxes) -> MinedBoxes:
        """Extend `previous` with the network's best boxes by OLN's score, and recompute novelty scores."""

        def propose_boxes(image: MiningImage) -> sources.ScoredBoxes:
            boxes, scores = self._run_network(self._network.score_localization, image)
            return sources.ScoredBoxes(boxes, scores, scores)

        mined = selection.add_self_training_boxes(previous, self.images, propose_boxes, self._config)
        return self._score_novelty(mined)

    def build_targets(self, mined: MinedBoxes) -> list[Targets]:
        targets = selection.build_targets(mined, self.images, self._config)
        if self._config.proposals != "none" or self._config.self_training:
            box_count = sum(int((~image.known).sum()) for image in targets)
            log.info("Mined %d boxes in %d images.", box_count, len(targets))
        return targets

    def write_report(self, mined: MinedBoxes, held_out: list[MiningImage], directory: Path) -> None:
        """Write the `--show-mined` files for `mined` to `directory`. TAPM's analysis is of `held_out`."""
        from kindof.mining import report  # matplotlib is slow to import

        classes = self._spec.classes
        config = self._config
        run_on_main_process(lambda: report.write_boxes(mined, self.images, classes, config, directory))
        if not (config.needs_autoencoder and report.has_withheld_labels(held_out, classes)):
            log.info("FKA, KOR and plots need soft labels, and validation labels that --classes excludes.")
            return
        try:
            scored = self.score_held_out(mined, held_out)
        except KindofError as error:  # such as a proposal file whose ids are ambiguous across the splits
            log.warning("FKA, KOR and plots are omitted: %s", error)
            return
        run_on_main_process(lambda: report.write_analysis(scored, held_out, classes, config, directory))

    def score_held_out(self, mined: MinedBoxes, held_out: list[MiningImage]) -> MinedBoxes:
        """Return the boxes of `held_out`, with novelty scores from models that are fitted to `mined`."""
        images = self.images + held_out
        source = self._add_teachers(self._build_source(images), images)
        fitted, fitted_images = self._append_exemplars(mined)
        count = len(fitted_images)
        boxes = fitted.concatenate(selection.select_boxes(held_out, source, self._config), count)
        scored = self._add_novelty_scores(boxes, fitted_images + held_out, count)
        scored = scored.select_rows(scored.image_index >= count)
        return scored._replace(image_index=scored.image_index - count)

    @property
    def _device(self) -> torch.device:
        return next(self._network.parameters()).device

    @cached_property
    def _teachers(self) -> Teachers:
        return Teachers(self._config.teachers, self._spec.backbone, self._device)

    @cached_property
    def _source(self) -> sources.ProposalSource:
        return self._build_source(self.images)

    def _build_source(self, images: list[MiningImage]) -> sources.ProposalSource:
        """Return the proposal source. For `sam`, it gives the detector's boxes, if the network has any."""
        config = self._config
        match config.proposals:
            case "detector" | "sam" if self._spec.recipe.has_box_decoder:
                names = self._network.layout.score_names
                names += ("objectness",) if self._spec.recipe.has_query_decoder else ()
                for name, power in config.score_powers.items():
                    if power and name not in names:
                        raise KindofError(f"mining.score_powers has '{name}'; use {', '.join(names)}")
                return self._propose_detector_boxes
            case "none" | "sam":
                return sources.propose_nothing
            case "freesolo":
                return lambda image: sources.propose_freesolo(image, self._extract_maps(image)[-1], config)
            case "selective-search":
                sources.create_selective_search()
                return lambda image: sources.propose_selective_search(image, config)
        check_proposal_source(config.proposals)
        return sources.read_proposal_file(Path(config.proposals), images, config)

    def _add_teachers(
        self, source: sources.ProposalSource, images: list[MiningImage]
    ) -> sources.ProposalSource:
        if self._config.proposals != "sam":
            return source
        profiles = self._spec.recipe.pretraining
        batch_size = (profiles.cuda if self._device.type == "cuda" else profiles.cpu).labelling_batch
        return build_teacher_source(images, source, self._teachers, self._config.teachers, batch_size)

    def _propose_detector_boxes(self, image: MiningImage) -> sources.ScoredBoxes:
        proposals = self._run_network(self._network.propose_refined, image)
        return sources.score_detector_proposals(proposals, self._config)

    def _compute_cache_path(self) -> Path:
        recipe = self._spec.recipe
        digest = hashlib.sha256()
        if self._config.proposals in ("detector", "sam") or not recipe.has_frozen_features:
            weights = self._network.state_dict()
            digest.update(save({name: value.cpu().contiguous() for name, value in weights.items()}))
        for image in self.images + self._exemplar_images:
            targets = [column.tolist() for column in vars(image.targets).values()]
            digest.update(repr((image.digest, image.sample.id, image.sample.path.stem, targets)).encode())
        # Soft labels are derived from the stored columns, so their settings are not part of the key.
        settings = self._config.model_dump(exclude={"proposals", "soft_labels", "gate", "self_training"})
        settings |= recipe.model_dump(include={"seed", *recipe.architecture.proposal_keys})
        source = sources.get_source_identity(self._config.proposals), self._config.needs_autoencoder
        if self._config.proposals == "sam":
            digest.update(self._teachers.cache_key.encode())
        code_digest = compute_source_digest("mining", "networks")
        return get_cache_path("mined", digest.digest(), source, settings, self._input_key, code_digest)

    def _score_novelty(self, mined: MinedBoxes) -> MinedBoxes:
        if not self._config.needs_autoencoder:
            return mined
        boxes, images = self._append_exemplars(mined)
        scored = self._add_novelty_scores(boxes, images, len(images))
        return scored.select_rows(scored.image_index < len(self.images))

    def _append_exemplars(self, mined: MinedBoxes) -> tuple[MinedBoxes, list[MiningImage]]:
        """Return `mined` with the labelled boxes of the exemplar images, and the images of the result."""
        if self._exemplar_images:
            exemplars = selection.select_boxes(self._exemplar_images, sources.propose_nothing, self._config)
            mined = mined.concatenate(exemplars, len(self.images))
        return mined, self.images + self._exemplar_images

    def _add_novelty_scores(self, boxes: MinedBoxes, images: list[MiningImage], count: int) -> MinedBoxes:
        seed = self._spec.recipe.seed
        return add_novelty_scores(boxes, images, self._extract_maps, self._config.tapm, seed, count)

    def _extract_maps(self, image: MiningImage) -> list[Tensor]:
        return self._run_network(lambda inputs: self._network.extract_feature_maps(inputs[0]), image)

    @torch.no_grad()
    def _run_network(self, method: Callable[[Tensor], T], image: MiningImage) -> T:
        self._network.eval()
        inputs = image.load_inputs()
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return method(inputs)


def check_proposal_source(proposals: str) -> None:
    """Raise `KindofError` unless `proposals` is a built-in source or a file."""
    if proposals not in PROPOSAL_SOURCES and not Path(proposals).is_file():
        choices = ", ".join(PROPOSAL_SOURCES)
        raise KindofError(f"no proposals '{proposals}'; give {choices} or a COCO results file")
