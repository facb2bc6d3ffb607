"""`export`: writes an exported model and verifies it against the library."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from kindof.config.model_spec import ModelSpec
from kindof.data import find_images
from kindof.errors import KindofError
from kindof.exporting import package, verification
from kindof.inference.detector import Detector
from kindof.model.files import find_model
from kindof.portable.onnx_detector import GRAPH_FILE, LABELS_FILE, NOUNS_FILE
from kindof.portable.prompt_inputs import TextLike, parse_prompts
from kindof.system.filesystem import PathLike, list_files, lock_output_directory, stage_output_directory
from kindof.system.progress import log
from kindof.system.threads import apply_threads_argument
from kindof.taxonomy import Taxonomy


@dataclass(frozen=True)
class ExportResult:
    output_directory: Path
    agreement: verification.Agreement


@apply_threads_argument
def export(
    model: PathLike,
    out: PathLike,
    *,
    size: int | None = None,
    taxonomy: PathLike | Taxonomy | None = None,
    text: TextLike = None,
    namer: bool = True,
    check: PathLike | Iterable[PathLike] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> ExportResult:
    """Write a directory that reproduces the library's detections with only onnxruntime, NumPy and Pillow.

    `out` is modified only after the export has matched the library on the `check` images.

    Args:
        model: `coco`, `voc`, a model directory or a Hugging Face id. Its backbone must be frozen in `train`.
        out: The output directory.
        size: The side length in pixels that images are resized to. Defaults to the model's.
        taxonomy: A taxonomy, or its file, that replaces the model's for grouping and labelling.
        text: Phrases outside the shipped nouns, to make them available as the export's text prompts.
        namer: Use the layers distilled from a teacher, which label unknowns and score prompts.
        check: Image files, directories or globs to verify on. Defaults to a few sample images.
        overwrite: Write into a non-empty directory, replacing a previous export in it.
        threads: The maximum number of CPU threads, for the whole process; by default all cores.

    Raises:
        KindofError: The model is not exportable, `out` is not empty, or the verification fails.
    """
    if missing := [name for name in ("onnx", "onnxruntime") if not find_spec(name)]:
        raise KindofError(f"export needs {' and '.join(missing)}; run: pip install 'kindof[export]'")
    texts = [request.name for request in parse_prompts(text, None)]
    model_directory = find_model(model)
    output_directory = Path(out).expanduser()
    _check_exportable(ModelSpec.load(model_directory))
    images = find_images(check or ()) or verification.find_sample_images()
    if list_files(output_directory) and not overwrite:
        raise KindofError(f"{output_directory} is not empty; choose another --out, or add --overwrite")
    with (
        lock_output_directory(output_directory),
        stage_output_directory(
            output_directory, LABELS_FILE, [package.PACKAGE_NAME, NOUNS_FILE]
        ) as staging_directory,
    ):
        from kindof.exporting.onnx_graph import write_graph  # imports PyTorch, so only after validation

        detector = Detector.load(
            model_directory, size=size, device="cpu", compiled=False, taxonomy=taxonomy, namer=namer
        )
        cases = verification.list_cases(detector, texts)
        expected = verification.predict_with_library(detector, images, cases)  # fails early on bad input
        log.info("Writing the graph.")
        write_graph(detector, staging_directory / GRAPH_FILE)
        package.write_labels(detector, staging_directory, texts)
        package.write_code(staging_directory)
        log.info("Checking it against the library.")
        agreement = verification.verify_export(staging_directory, images, expected, cases)
        return ExportResult(output_directory, agreement)


def _check_exportable(spec: ModelSpec) -> None:
    recipe = spec.recipe
    if not recipe.is_exportable:
        reason = f"trains its backbone ({recipe.name})"
        if recipe.has_frozen_features:
            reason = f"has a {recipe.head} head"
        raise KindofError(
            f"only models with a frozen backbone and the taro head can be exported, and this one {reason};"
            " train one without --recipe, or run this one with kindof predict"
        )
