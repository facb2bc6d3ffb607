"""Runs an exported model with ONNX Runtime."""

import json
import os
from copy import copy
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from ..errors import translate_read_errors
from .box_ops import Floats
from .detection import Detection
from .image_io import ImageLike, read_reduced_image, resize_image
from .labelling import LabelTree
from .outputs import GraphOutputs
from .postprocess import Postprocessor, check_threshold
from .postprocess_config import PostprocessConfig
from .prompt_inputs import ExamplesLike, TextLike, parse_prompts
from .ranking import DecisionRules
from .semantics import NounTable
from .stored_lexicon import StoredLexicon

GRAPH_FILE = "model.onnx"
LABELS_FILE = "labels.json"
NOUNS_FILE = "nouns.npz"
INPUT_NAME = "pixels"


class Detector:
    """Loads the export in `directory`. `session_options` are passed to `onnxruntime.InferenceSession`."""

    def __init__(self, directory: str | os.PathLike[str], **session_options: Any) -> None:
        labels_path = Path(directory, LABELS_FILE)
        with translate_read_errors(labels_path, KeyError, TypeError):
            labels = json.loads(labels_path.read_bytes())
            self.size: int = labels["size"]
            self.class_ids: dict[str, int | str] = labels["class_ids"]
            config = PostprocessConfig.from_dict(labels["postprocess"])
            rules = DecisionRules(**labels["rules"])
            tree = LabelTree(**labels["tree"])
            self._lexicon = StoredLexicon(**labels["lexicon"]) if "lexicon" in labels else None
        nouns = _load_nouns(Path(directory, NOUNS_FILE)) if self._lexicon else None
        self._postprocessor = Postprocessor(config, rules, tree, nouns)
        self._model_class_ids = self.class_ids
        session_options = {"providers": ["CPUExecutionProvider"]} | session_options
        self._session = _import_onnxruntime().InferenceSession(Path(directory, GRAPH_FILE), **session_options)

    def with_prompts(self, text: TextLike = None, examples: ExamplesLike = None) -> Self:
        """Return a copy that also detects these prompts, in place of any others.

        Args:
            text: Shipped nouns, or phrases given to `kindof export`, as a list or separated by commas.
            examples: Each name's examples. One is a crop of the object, or `(image, (x0, y0, x1, y1))`.

        Raises:
            KindofError: The model does not support prompts, or a prompt is invalid or was not exported.
        """
        requests = parse_prompts(text, examples)
        if not requests:
            return self
        prompted = copy(self)
        prompted._postprocessor = self._postprocessor.with_prompts(requests, self._lexicon, self._run_graph)
        assert prompted._postprocessor.prompts
        prompted.class_ids = prompted._postprocessor.prompts.extend_ids(self._model_class_ids)
        return prompted

    def predict(
        self,
        image: ImageLike,
        *,
        threshold: float | None = None,
        text: TextLike = None,
        examples: ExamplesLike = None,
    ) -> tuple[Detection, ...]:
        """Return the detections in `image`, by descending score.

        Args:
            image: A path, encoded bytes, a PIL image or an RGB array.
            threshold: Minimum score. Defaults to the model's thresholds; 0 returns the top 100 boxes.
            text: As for `with_prompts`.
            examples: As for `with_prompts`, which runs them only once.

        Raises:
            KindofError: `image` cannot be read, or `threshold` or a prompt is invalid.
        """
        check_threshold(threshold)
        postprocessor = self.with_prompts(text, examples)._postprocessor
        reduced_image, (width, height) = read_reduced_image(image, self.size)
        return postprocessor(self._run_graph(reduced_image), width, height, threshold)

    def _run_graph(self, image: Image.Image) -> GraphOutputs[Floats]:
        pixels = resize_image(image, self.size, self.size)[None]
        names = [output.name for output in self._session.get_outputs()]
        batches = self._session.run(names, {INPUT_NAME: pixels})
        arrays = {name: batch[0] for name, batch in zip(names, batches, strict=True)}
        return GraphOutputs(**{"semantics": arrays["boxes"][:, :0]} | arrays)


def _load_nouns(path: Path) -> NounTable:
    with translate_read_errors(path, BadZipFile, EOFError, TypeError), np.load(path) as arrays:
        return NounTable(**arrays)


def _import_onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # must be set before the import
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # some Windows builds ignore the variable
    return onnxruntime
