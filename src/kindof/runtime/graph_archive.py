"""A transformer model's `GRAPHS_FILE`: a ZIP archive of stored graphs, which have no weights.

A graph's name is a digest of the settings that tracing fixes. A graph is therefore shared by the models that
have those settings, and is traced again if the settings in `model.json` are edited.
"""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kindof.config.model_spec import GRAPHS_FILE, BackboneSpec, ModelSpec, describe_damaged_file
from kindof.errors import KindofError, translate_read_errors
from kindof.portable.box_ops import Floats
from kindof.portable.outputs import OUTPUT_NAMES
from kindof.runtime.graph_serialization import StoredGraph, build_graph
from kindof.system.extras import require_train_extra
from kindof.system.filesystem import compute_cache_key, write_atomically

_MAX_MEMBER_BYTES = {".json": 2_000_000, ".safetensors": 200_000_000}  # in the order of `StoredGraph`
_traced_graphs: dict[str, StoredGraph] = {}


class GraphPart(NamedTuple):
    """One stage of prediction."""

    name: str
    output_count: int
    trace: Callable[[Any], StoredGraph]  # takes the module `tracing`, which imports PyTorch


def describe_backbone(spec: BackboneSpec) -> GraphPart:
    """Return the part that maps pixels to features."""
    key = compute_cache_key(spec.width, spec.patch, spec.vit and spec.vit.model_dump())
    return GraphPart(f"backbone-{key}", 1, lambda tracing: tracing.trace_backbone(spec))


def describe_network(spec: ModelSpec) -> GraphPart:
    """Return the part that maps features to queries."""
    config = spec.recipe.transformer
    settings = config.width, config.layer_count, config.candidate_count, config.nms_iou, config.pooling_scale
    key = compute_cache_key(spec.backbone.width, spec.recipe.queries, settings)
    return GraphPart(f"network-{key}", 3, lambda tracing: tracing.trace_network(spec))


def describe_head(spec: ModelSpec, namer_path: Path | None) -> GraphPart:
    """Return the part that maps queries to `GraphOutputs`. Raises `KindofError` if the namer is damaged."""
    recipe = spec.recipe
    namer_shapes = {}
    if namer_path:
        message = describe_damaged_file(namer_path)
        with translate_read_errors(message, SafetensorError), safe_open(namer_path, "numpy") as file:
            namer_shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
    nodes = len(spec.classes), spec.taxonomy.get_parent_indices(spec.classes), spec.dismisses
    probes = [spec.classes.index(name) if name in spec.classes else -1 for name in spec.probe_labels]
    widths = spec.backbone.width, recipe.transformer.width, recipe.hidden
    settings = recipe.taro.couple, recipe.taro.objectness, recipe.taro.temperature, recipe.calibrator.max_side
    key = compute_cache_key(
        nodes, probes, spec.few_shot_weights, widths, settings, namer_shapes, OUTPUT_NAMES
    )
    return GraphPart(f"head-{key}", len(OUTPUT_NAMES), lambda tracing: tracing.trace_head(spec, namer_path))


def load_graph(
    part: GraphPart, directory: Path, weights: Mapping[str, Floats], input_shapes: Sequence[Sequence[int]]
) -> Any:
    """Return the `openvino.Model` of `part` for `input_shapes`, with `weights` as constants.

    If the model in `directory` has no such graph, it is traced, which needs PyTorch.

    Raises:
        KindofError: The archive is damaged, or the graph does not match `weights`.
    """
    stored = _read_graph(part, directory) or _trace_graph(part)
    message = f"the graph or the weights in {directory} are damaged; copy or download the model again"
    with translate_read_errors(message, Exception):
        graph = build_graph(stored, weights, input_shapes)
        if (len(graph.inputs), len(graph.outputs)) != (len(input_shapes), part.output_count):
            raise ValueError(f"{part.name} has {len(graph.inputs)} inputs and {len(graph.outputs)} outputs")
    return graph


def compute_graph_digests(parts: Sequence[GraphPart], directory: Path) -> list[str]:
    """Return the digests of the stored files of `parts`, for cache keys. A missing graph has none."""
    contents = (content for part in parts for content in _read_graph(part, directory) or ())
    return [hashlib.sha256(content).hexdigest() for content in contents]


def write_graphs(directory: Path, spec: ModelSpec, namer_path: Path | None, source: Path | None) -> None:
    """Write the archive of the model in `directory`, reusing the graphs of the model directory `source`."""
    heads = [describe_head(spec, path) for path in dict.fromkeys([None, namer_path])]
    graphs = {}
    for part in (describe_backbone(spec.backbone), describe_network(spec), *heads):
        stored = None
        with suppress(KindofError):  # a damaged archive is replaced
            stored = _read_graph(part, source) if source else None
        graphs[part.name] = stored or _trace_graph(part)
    with write_atomically(directory / GRAPHS_FILE) as path, zipfile.ZipFile(path, "w") as archive:
        for name, stored in graphs.items():
            for suffix, content in zip(_MAX_MEMBER_BYTES, stored, strict=True):
                archive.writestr(zipfile.ZipInfo(name + suffix), content, zipfile.ZIP_DEFLATED)


def _read_graph(part: GraphPart, directory: Path) -> StoredGraph | None:
    path = directory / GRAPHS_FILE
    if not path.is_file():
        return None
    errors = zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, EOFError
    with translate_read_errors(describe_damaged_file(path), *errors), zipfile.ZipFile(path) as archive:
        if f"{part.name}.json" not in archive.namelist():
            return None
        limits = _MAX_MEMBER_BYTES.items()
        return StoredGraph(*(_read_member(archive, part.name + suffix, limit) for suffix, limit in limits))


def _read_member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    """Return the member `name`. `ZipFile.read` would decompress past its declared size, as does bzip2."""
    member = archive.getinfo(name)
    if member.file_size > max_bytes or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} exceeds {max_bytes:,} bytes, or is not compressed with deflate")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _trace_graph(part: GraphPart) -> StoredGraph:
    if part.name not in _traced_graphs:
        with require_train_extra(f"a model whose {GRAPHS_FILE} is missing or does not match its model.json"):
            _traced_graphs[part.name] = part.trace(import_module("kindof.runtime.tracing"))
    return _traced_graphs[part.name]
