"""Writes an export's labels file and Python package."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

import kindof.errors as errors
import kindof.portable as portable
from kindof.inference.detector import Detector
from kindof.portable.onnx_detector import LABELS_FILE, NOUNS_FILE

PACKAGE_NAME = "kindof_onnx"
SCRIPTS_DIRECTORY = Path(__file__).parent / "scripts"
_INIT_SOURCE = '''"""kindof's image input and post-processing (Apache-2.0), copied by `kindof export`."""

from .errors import KindofError
from .portable.detection import Detection
from .portable.onnx_detector import Detector

__all__ = ["Detection", "Detector", "KindofError"]
'''


def write_labels(detector: Detector, output_directory: Path, texts: Sequence[str] = ()) -> None:
    """Write the files from which an export rebuilds the post-processor of `detector`, and prompts `texts`."""
    spec = detector.spec
    labels = {
        "size": detector.size,
        "class_ids": spec.class_ids,
        "nodes": spec.taxonomy.list_nodes(spec.classes),
        "rules": detector.postprocessor.rules._asdict(),
        "postprocess": asdict(detector.postprocessor.config),
        "tree": detector.postprocessor.labeller.tree._asdict(),
    }
    if detector.lexicon and (scorer := detector.postprocessor.noun_scorer):
        labels["lexicon"] = detector.lexicon.build_stored_lexicon(texts)._asdict()
        np.savez(output_directory / NOUNS_FILE, **scorer.nouns._asdict())
    (output_directory / LABELS_FILE).write_text(json.dumps(labels) + "\n", encoding="utf-8")


def write_code(output_directory: Path) -> None:
    """Write `example.py`, and copy `errors` and all of `portable` into the package `kindof_onnx`."""
    package_directory = output_directory / PACKAGE_NAME
    # The sources are located by import, so moving one raises an error and a new submodule is included.
    source_root = Path(portable.__file__).parents[1]
    for source in (Path(errors.__file__), *Path(portable.__file__).parent.rglob("*.py")):
        destination = package_directory / source.relative_to(source_root)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, destination)
    (package_directory / "__init__.py").write_text(_INIT_SOURCE, encoding="utf-8")
    shutil.copyfile(SCRIPTS_DIRECTORY / "example.py", output_directory / "example.py")
