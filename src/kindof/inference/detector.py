"""The `Detector` class: loads a model and detects objects in images."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, cast, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kindof.config.model_spec import ModelSpec
from kindof.data import find_images
from kindof.errors import KindofError
from kindof.inference import crop_semantics, tiling
from kindof.inference.external_merge import merge_external, validate_external, validate_external_list
from kindof.inference.label_tree import build_postprocessor, build_semantic_postprocessor
from kindof.inference.lexicon import ModelLexicon
from kindof.model.files import find_model, find_namer, import_head, read_namer_senses
from kindof.portable.box_ops import Floats
from kindof.portable.detection import Detection
from kindof.portable.image_io import ImageLike, read_image, read_reduced_image, resize_image
from kindof.portable.outputs import GraphOutputs
from kindof.portable.postprocess import Postprocessor, check_threshold
from kindof.portable.prompt_inputs import ExamplesLike, TextLike, parse_prompts
from kindof.portable.prompts import PromptScorer
from kindof.results.detections import Detections
from kindof.runtime.devices import select_device
from kindof.runtime.engine import EngineOptions, Precision, build_model_engine
from kindof.system.blas import use_one_blas_thread
from kindof.system.concurrency import map_threaded
from kindof.system.filesystem import PathLike
from kindof.taxonomy import Taxonomy, regroup_classes

if TYPE_CHECKING:
    from supervision import Detections as External

    from kindof.heads import Head
    from kindof.runtime.openvino_engine import OpenVinoEngine


class ImageOutputs(NamedTuple):
    """The graph outputs of one image and of its tiles, before post-processing."""

    source: ImageLike
    width: int
    height: int
    outputs: GraphOutputs[Floats]
    tiles: Sequence[tuple[tiling.Region, GraphOutputs[Floats]]] = ()


class Detector:
    """Detects known and unknown objects. It is thread-safe. Create one with `Detector.load`.

    >>> detections = Detector.load("coco").predict("street.jpg")
    >>> [detection.label for detection in detections.unknown]
    """

    lanes = 1
    """The number of images processed concurrently, from a list or from that many calling threads."""
    tiles = 1
    crops = 0
    precision: Precision = "int8"
    prompt_key: str | None = None
    """A digest of the prompts of `with_prompts`, or None if there is none."""
    _prompts: PromptScorer | None = None
    lexicon: ModelLexicon | None = None
    """Interprets prompts. It is None for a model without semantic embeddings."""

    def __init__(
        self,
        directory: Path,
        spec: ModelSpec,
        taxonomy: Taxonomy | None,
        tiles: int,
        crops: int,
        options: EngineOptions,
    ):
        self.model_directory = directory
        self.spec = spec
        self.tiles = tiles
        self.crops = crops
        self.size = options.size
        self.device = options.device
        self.threads = options.threads
        self.precision = options.precision
        self.namer_path = options.namer_path
        self.lexicon = ModelLexicon.load(spec, self.namer_path) if self.namer_path else None
        if taxonomy is not None:
            taxonomy = regroup_classes(spec.taxonomy, spec.classes, taxonomy, warn_unused=not self.lexicon)
        self.taxonomy = spec.taxonomy if taxonomy is None else taxonomy
        if self.lexicon:
            self.postprocessor = build_semantic_postprocessor(spec, self.lexicon, taxonomy)
        else:
            senses = read_namer_senses(self.namer_path) if self.namer_path else ()
            self.postprocessor = build_postprocessor(spec, senses, taxonomy)
        if crops:
            if not self.supports_prompts:
                raise KindofError(
                    "--crops replaces the semantic embeddings of a transformer model's namer, and this model"
                    " has none; use a model of the transformer recipe, without --no-namer"
                )
            crop_semantics.load_crop_encoder(self.threads)
        self._last_text_prompts: list[tuple[tuple[str, ...], Postprocessor]] = []
        self._preprocessing = spec.preprocessing.model_copy(update={"size": self.size})
        self._engine = build_model_engine(directory, spec, options)
        # One image's tiles or crops saturate the processor.
        self.lanes = self._engine.concurrency if tiles == 1 and not crops else 1

    @classmethod
    def load(
        cls,
        model: PathLike = "coco",
        *,
        size: int | None = None,
        device: str | None = None,
        compiled: bool = True,
        taxonomy: PathLike | Taxonomy | None = None,
        namer: bool = True,
        head: "type[Head] | str | None" = None,
        threads: int | None = None,
        precision: Precision | None = None,
        tiles: int = 1,
        crops: int = 0,
    ) -> Self:
        """Load a model.

        Args:
            model: A shipped model (`coco`, `voc`), a model directory or a Hugging Face id.
            size: The side length in pixels that images are resized to. Defaults to the model's.
            device: `cpu`, `cuda`, `cuda:N` or `mps`. Defaults to a GPU if one is available.
            compiled: Use OpenVINO on a CPU and CUDA graphs on a GPU, instead of eager PyTorch.
            taxonomy: A taxonomy, or its file, that replaces the model's for grouping and labelling.
            namer: Use the layers distilled from a teacher, which label unknowns and score prompts.
            head: For a model with a custom head: its class, or `module:Class`.
            threads: Maximum threads for the model, and for each video codec. Defaults to all cores. In eager
                PyTorch, this applies to the whole process.
            precision: The lowest precision of the compiled model: `int8`, `bf16` or `fp32`. A higher one is
                used if the CPU or the model does not support it. Defaults to `default_precision` in the
                model's `model.json`. With CUDA the first two mean fp16.
            tiles: Also process overlapping square tiles, this many along the image's longer side.
            crops: Run SigLIP 2 itself on this many of the best boxes of each image or tile. It is slower, and
                more exact for prompts and names.

        Raises:
            KindofError: The model cannot be found or read, or an option is invalid.
        """
        if threads is not None and threads < 1:
            raise KindofError(f"--threads must be 1 or more, not {threads}")
        tiling.check_tile_count(tiles)
        crop_semantics.check_crop_count(crops)
        if taxonomy is not None and not isinstance(taxonomy, Taxonomy):
            taxonomy = Taxonomy.load(taxonomy)
        directory = find_model(model)
        spec = ModelSpec.load(directory)
        options = EngineOptions(
            size=spec.backbone.round_size(spec.preprocessing.size if size is None else size),
            device=select_device(device),
            compiled=compiled,
            threads=threads,
            precision=precision or spec.default_precision,
            namer_path=find_namer(directory, spec) if namer else None,
            head_class=import_head(head),
        )
        return cls(directory, spec, taxonomy, tiles, crops, options)

    @property
    def classes(self) -> list[str]:
        """The labels of known detections: the model's classes, and then any prompts."""
        return list(self._prompts.labels if self._prompts else self.spec.classes)

    @property
    def class_ids(self) -> dict[str, int | str]:
        """The id of each of `classes`: as in the training data, or for a prompt an unused integer."""
        return self._prompts.extend_ids(self.spec.class_ids) if self._prompts else self.spec.class_ids

    @property
    def yolo_ids(self) -> dict[str, int]:
        """The same for YOLO labels."""
        return self._prompts.extend_ids(self.spec.yolo_ids) if self._prompts else self.spec.yolo_ids

    @property
    def supports_prompts(self) -> bool:
        """Whether the model has the semantic embeddings that `text` and `examples` need."""
        return self.lexicon is not None and self.postprocessor.supports_prompts

    def with_prompts(self, text: TextLike = None, examples: ExamplesLike = None) -> Self:
        """Return a copy that also detects these prompts, in place of others. It shares the compiled model.

        Args:
            text: Names or phrases, as a list or separated by commas.
            examples: Each name's examples. One is a crop of the object, or `(image, (x0, y0, x1, y1))`.

        Raises:
            KindofError: The model does not support prompts, a prompt is invalid, or a text needs the text
                encoder and that is unavailable.
        """
        requests = parse_prompts(text, examples)
        if not requests:
            return self
        summary = [(item.name, item.is_text, [example.box for example in item.examples]) for item in requests]
        digest = hashlib.sha256(repr(summary).encode())

        def run_graph(image: Image.Image) -> GraphOutputs[Floats]:
            digest.update(image.tobytes())
            return self._run_view(image)

        prompted = copy(self)
        key = () if examples else tuple(request.name for request in requests)
        cached = dict(self._last_text_prompts).get(key)
        prompted.postprocessor = cached or self.postprocessor.with_prompts(requests, self.lexicon, run_graph)
        if key:  # `predict` is often called for each frame with the same text
            self._last_text_prompts[:] = [(key, prompted.postprocessor)]
        prompted._prompts = prompted.postprocessor.prompts
        prompted.prompt_key = digest.hexdigest()
        return prompted

    @overload
    def predict(  # type: ignore[overload-overlap]
        self,
        images: ImageLike,
        *,
        threshold: float | None = None,
        known: "External | None" = None,
        text: TextLike = None,
        examples: ExamplesLike = None,
    ) -> Detections: ...
    @overload
    def predict(
        self,
        images: Iterable[ImageLike],
        *,
        threshold: float | None = None,
        known: "Iterable[External] | None" = None,
        text: TextLike = None,
        examples: ExamplesLike = None,
    ) -> list[Detections]: ...

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        *,
        threshold: float | None = None,
        known: "External | Iterable[External] | None" = None,
        text: TextLike = None,
        examples: ExamplesLike = None,
    ) -> Detections | list[Detections]:
        """Detect objects in one image, or in each of several.

        Args:
            images: A path, encoded bytes, a PIL image or an RGB array. An iterable of those, a directory or
                a glob returns a list.
            threshold: Minimum score. Defaults to the model's calibrated thresholds; 0 returns the top 100
                boxes, each unknown with its most likely group.
            known: An external detector's `supervision.Detections`, or a list with one for each image. Its
                boxes come first and unchanged, followed by the objects that it missed.
            text: Names of other objects to detect, as for `with_prompts`.
            examples: Images of other objects to detect, as for `with_prompts`, which runs them only once.

        Raises:
            KindofError: An image cannot be read, or `threshold`, `known` or a prompt is invalid.
        """
        check_threshold(threshold)
        detector = self.with_prompts(text, examples)
        if isinstance(images, str | os.PathLike) and not Path(images).is_file():
            expanded = Path(images).expanduser()
            images = expanded if expanded.is_file() else find_images(images)
        if isinstance(images, str | bytes | Image.Image | np.ndarray) or not isinstance(images, Iterable):
            external = None if known is None else validate_external(known)
            return detector.postprocess(self.run_model(images), threshold, external)

        def detect_objects(pair: tuple[ImageLike, "External | None"]) -> Detections:
            image, external = pair
            return detector.postprocess(self.run_model(image), threshold, external)

        sources: Iterable[ImageLike] = _snapshot_images(images)
        externals: Iterable[External | None] = repeat(None)
        if known is not None:
            sources = list(sources)
            externals = validate_external_list(known, len(sources))
        return list(map_threaded(detect_objects, zip(sources, externals, strict=False), self.lanes))

    def run_model(self, source: ImageLike) -> ImageOutputs:
        """Decode `source` and run the model. The result can be post-processed at several thresholds."""
        if not self._needs_full_resolution:
            image, (width, height) = read_reduced_image(source, self.size)
            return ImageOutputs(source, width, height, self._run_engine(image))
        image = read_image(source)
        config = self.spec.postprocess.tiling

        def run_tile(region: tiling.Region) -> tuple[tiling.Region, GraphOutputs[Floats]]:
            tile_outputs = self._run_view(image.crop(region))
            return region, tiling.compact_outputs(tile_outputs, config.queries_per_tile)

        regions = tiling.compute_tile_regions(image.width, image.height, self.tiles, config)
        outputs = self._run_view(image)
        tiles = list(map_threaded(run_tile, regions, self._engine.concurrency))
        return ImageOutputs(source, image.width, image.height, outputs, tiles)

    def postprocess(
        self, image: ImageOutputs, threshold: float | None = None, known: "External | None" = None
    ) -> Detections:
        """Convert the result of `run_model` to detections. `threshold` and `known` are as for `predict`."""
        source = image.source
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        objects = tuple(detection for detection, _ in self._detect_in_views(image, threshold))
        detections = Detections(
            path,
            image.width,
            image.height,
            objects,
            source,
            self.class_ids,
            yolo_ids=self.yolo_ids,
            group_names=tuple(self.taxonomy.groups),
        )
        if known is None:
            return detections
        return merge_external(known, detections, self.spec.postprocess.ranking.same_object_iou)

    def postprocess_with_embeddings(
        self, image: ImageOutputs, threshold: float | None = None
    ) -> tuple[tuple[Detection, ...], NDArray[np.float32]]:
        """Return the n detections that `postprocess` would, and their embeddings [n, D]."""
        return self.postprocess_with_features(image, threshold)[:2]

    def postprocess_with_features(
        self, image: ImageOutputs, threshold: float | None = None
    ) -> tuple[tuple[Detection, ...], NDArray[np.float32], list[Floats]]:
        """Extend `postprocess_with_embeddings` with each detection's semantic embedding [E]; E may be 0."""
        pairs = self._detect_in_views(image, threshold)
        embeddings = np.array([outputs.embeddings[query] for _, (outputs, query) in pairs], np.float32)
        embeddings = embeddings.reshape(-1, image.outputs.embeddings.shape[1])
        semantics = [outputs.semantics[query] for _, (outputs, query) in pairs]
        return tuple(detection for detection, _ in pairs), embeddings, semantics

    @property
    def _needs_full_resolution(self) -> bool:
        return self.tiles > 1 or self.crops > 0

    def _run_view(self, image: Image.Image) -> GraphOutputs[Floats]:
        outputs = self._run_engine(image)
        if not self.crops:
            return outputs
        return crop_semantics.replace_semantics(image, outputs, self.crops, self.spec.postprocess)

    def _run_engine(self, image: Image.Image) -> GraphOutputs[Floats]:
        pixels = resize_image(image, *self._preprocessing.compute_input_size(*image.size))
        return self._engine(pixels[None]).map_arrays(lambda batch: batch[0])

    @use_one_blas_thread()
    def _detect_in_views(
        self, image: ImageOutputs, threshold: float | None
    ) -> list[tuple[Detection, tuple[GraphOutputs[Floats], int]]]:
        """Return each detection of `image` with its view's outputs and its query, merged across the views."""
        results = self.postprocessor.detect_with_queries(image.outputs, image.width, image.height, threshold)
        pairs = [(detection, (image.outputs, query)) for query, detection in results]
        if not image.tiles:
            return pairs
        config = self.spec.postprocess
        margin = config.tiling.edge_margin
        view_indices = [0] * len(pairs)
        for view_index, (region, outputs) in enumerate(image.tiles, start=1):
            left, top, right, bottom = region
            results = self.postprocessor.detect_with_queries(outputs, right - left, bottom - top, threshold)
            for query, local in results:
                if detection := tiling.translate_detection(local, region, image.width, image.height, margin):
                    pairs.append((detection, (outputs, query)))
                    view_indices.append(view_index)
        detections = [detection for detection, _ in pairs]
        keep_indices = tiling.merge_views(detections, view_indices, config.ranking.same_object_iou)
        max_count = config.ranking.max_detections if threshold == 0 else None
        return [pairs[index] for index in keep_indices[:max_count]]


def run_detectors(detectors: Sequence[Detector], source: ImageLike) -> list[ImageOutputs]:
    """Return each detector's `run_model(source)`. If all have one compiled backbone, it runs only once."""
    first, *others = detectors
    keys = {
        None if item._needs_full_resolution else getattr(item._engine, "backbone_key", None)
        for item in detectors
    }
    if not others or len(keys) > 1 or None in keys:
        return [detector.run_model(source) for detector in detectors]
    image, (width, height) = read_reduced_image(source, first.size)
    engine, *other_engines = (cast("OpenVinoEngine", detector._engine) for detector in detectors)
    batches = engine.run_with(resize_image(image, first.size, first.size)[None], other_engines)
    return [ImageOutputs(source, width, height, batch.map_arrays(lambda rows: rows[0])) for batch in batches]


def _snapshot_images(images: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Decode lazy PIL `images` in this thread, and copy an iterator's, since it may reuse one buffer."""
    for image in images:
        loaded = read_image(image) if isinstance(image, Image.Image) else image
        may_change = isinstance(loaded, Image.Image | np.ndarray) and not isinstance(images, Sequence)
        yield copy(loaded) if may_change else image
