"""A network, a head, a calibrator and an optional namer as one PyTorch module."""

import pkgutil
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Self, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from kindof.config.architectures import BUILTIN_HEADS
from kindof.config.model_spec import WEIGHTS_FILE, ModelSpec, describe_damaged_file
from kindof.errors import KindofError, translate_read_errors
from kindof.heads import Head, HeadOutput, Layout, QueryTargets
from kindof.heads.calibrator import Calibrator, JointCalibrator
from kindof.heads.namer import Namer, load_namer
from kindof.heads.probes import LabelProbes
from kindof.networks import Counts, Losses, Network, Queries, Targets
from kindof.networks.build import build_network
from kindof.networks.decoder_network import DecoderNetwork
from kindof.networks.structures import sum_losses
from kindof.networks.transformer.network import TransformerNetwork
from kindof.portable.outputs import GraphOutputs
from kindof.system.filesystem import write_atomically

HeadClass = type[Head] | None  # None for a built-in head
_MAX_FULL_PRECISION_ELEMENTS = 10_000


class Model(nn.Module):
    """Maps pixels, or a frozen backbone's features, to `GraphOutputs`."""

    def __init__(self, network: Network, head: Head, calibrator: Calibrator, uses_calibrator: bool) -> None:
        super().__init__()
        self.network = network
        self.head = head
        self.calibrator = calibrator
        self.namer: Namer | None = None
        self._uses_calibrator = uses_calibrator

    @classmethod
    def build(cls, spec: ModelSpec, head_class: HeadClass = None) -> Self:
        """Build the untrained model of `spec`. Raises `KindofError` unless `head_class` suits its head."""
        recipe = spec.recipe
        head_class = _select_head_class(recipe.head, head_class)
        network = build_network(spec.backbone, recipe)
        parents = spec.taxonomy.get_parent_indices(spec.classes)
        if spec.dismisses:
            parents = [*parents, -1]
        score_names = network.layout.score_names
        width = network.layout.embedding_width
        hidden_width = recipe.hidden if recipe.has_backbone_embeddings else 0
        head = head_class(Layout(width, len(score_names), len(spec.classes), parents, hidden_width), recipe)
        if spec.probe_labels:  # a label that is not a class is `dismiss`, which has the last node
            nodes = {name: index for index, name in enumerate(spec.classes)}
            label_nodes = [nodes.get(name, len(parents) - 1) for name in spec.probe_labels]
            head.probes = LabelProbes(width, len(spec.classes), label_nodes, head.ancestor_mask)
        calibrator_class = JointCalibrator if recipe.has_query_decoder else Calibrator
        calibrator = calibrator_class(score_names, spec.few_shot_weights, recipe.calibrator)
        return cls(network, head, calibrator, recipe.uses_calibrator)

    @classmethod
    def load(
        cls, directory: Path, spec: ModelSpec, namer_path: Path | None = None, head_class: HeadClass = None
    ) -> Self:
        """Load the model in `directory`, in evaluation mode. Raises `KindofError` if a file is damaged."""
        model = cls.build(spec, head_class)
        path = directory / WEIGHTS_FILE
        with translate_read_errors(describe_damaged_file(path), SafetensorError, RuntimeError):
            model.load_state_dict(load_file(path))
        model.namer = load_namer(namer_path) if namer_path else None
        return model.eval()

    def save(self, directory: Path, half_precision: bool) -> None:
        """Write the weights to `directory`. With `half_precision`, large tensors are stored as float16."""
        with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
            temporary_path.write_bytes(save(prepare_tensors(self.state_dict(), half_precision)))

    @property
    def decoder_network(self) -> DecoderNetwork:
        """The network, for a model whose recipe has `has_box_decoder` but no query decoder."""
        return cast(DecoderNetwork, self.network)

    @property
    def query_network(self) -> TransformerNetwork:
        """The network, for a model whose recipe has `has_query_decoder`."""
        return cast(TransformerNetwork, self.network)

    def forward(self, inputs: Tensor) -> GraphOutputs[Tensor]:
        return self.score_queries(self.network(inputs))

    def score_queries(self, queries: Queries) -> GraphOutputs[Tensor]:
        """Run the head, the calibrator and the namer on `queries`."""
        outputs = self.build_outputs(queries, self.head(queries))
        return self.namer.extend_outputs(outputs) if self.namer else outputs

    def build_outputs(self, queries: Queries, head_output: HeadOutput) -> GraphOutputs[Tensor]:
        """Convert `head_output` to final scores, which are 0 for padding. The namer's are empty."""
        if self._uses_calibrator:
            nodes, known, unknown = self.calibrator(queries, head_output)
        else:
            nodes, known, unknown = self.head.rank(head_output)
        return GraphOutputs(
            boxes=queries.boxes,
            nodes=self.head.add_group_scores(nodes),
            known=known * queries.valid,
            unknown=unknown * queries.valid,
            senses=known[..., None][..., :0],
            semantics=known[..., None][..., :0],
            embeddings=queries.embeddings,
        )

    def compute_losses(self, images: Sequence[Tensor], targets: Sequence[Targets], counts: Counts) -> Losses:
        """Return the network's and the head's losses on `images`, each summed over the network's layers."""
        batches = []
        losses = []
        # Images of different sizes pass through the network separately, so that none is padded.
        for _, pairs in groupby(zip(images, targets, strict=True), key=lambda pair: pair[0].shape):
            inputs, batch_targets = zip(*pairs, strict=True)
            queries, batch_losses = self.network.forward_training(torch.stack(inputs), batch_targets, counts)
            batches.append(queries)
            losses.append(batch_losses)
        last_layer = Queries.concatenate(batches)
        for queries in (*last_layer.auxiliary, last_layer):
            output = self.head(queries)
            class_log_scores = output.log_scores[..., : self.head.classes]
            assignment = self.network.assign_targets(queries, targets, class_log_scores)
            head_losses = self.head.losses(output, QueryTargets.from_assignment(targets, assignment), counts)
            omitted = () if queries is last_layer else self.head.last_layer_losses
            losses.append({name: loss for name, loss in head_losses.items() if name not in omitted})
            losses.append(self.network.compute_box_losses(queries, targets, assignment, counts))
        return sum_losses(losses)


def prepare_tensors(state: Mapping[str, Tensor], half_precision: bool) -> dict[str, Tensor]:
    """Return `state` as it is saved: contiguous on the CPU, with large tensors in float16 if requested."""
    tensors = {}
    for name, tensor in state.items():
        use_half = half_precision and tensor.numel() > _MAX_FULL_PRECISION_ELEMENTS
        tensors[name] = (tensor.half() if use_half else tensor).cpu().contiguous()
    return tensors


def _select_head_class(name: str, custom_class: HeadClass) -> type[Head]:
    """Return the built-in head `name`, or else `custom_class`. A custom `name` is never imported."""
    if name in BUILTIN_HEADS:
        builtin_class = pkgutil.resolve_name(f"kindof.heads.{BUILTIN_HEADS[name].implementation}")
        if custom_class not in (None, builtin_class):
            raise KindofError(f"this model has the built-in head '{name}'; leave out --head")
        return builtin_class
    if custom_class is None:
        raise KindofError(f"this model's head is third-party code; if you trust it, give --head {name}")
    if not (isinstance(custom_class, type) and issubclass(custom_class, Head)):
        raise KindofError(f"{custom_class!r} is not a subclass of kindof.heads.Head")
    return custom_class
