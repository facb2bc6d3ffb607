"""`kindof export`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kindof.cli.prompts import join_text_options
from kindof.cli.reporting import format_count
from kindof.system.progress import log


def run_export(
    *,
    model: str,
    out: Path,
    size: int | None = None,
    taxonomy: Path | None = None,
    text: list[str] | None = None,
    no_namer: bool = False,
    check: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    """Write a model as ONNX, with the code that runs it on onnxruntime, NumPy and Pillow alone.

    Args:
        model: coco, voc, a model directory or a Hugging Face id. Its recipe is strict or transformer.
        out: The directory to write.
        size: The input side length in pixels. The default is the model's.
        taxonomy: A YAML taxonomy that replaces the model's, to group classes and label unknowns.
        text: Phrases outside the shipped nouns, to make them available as the export's text prompts.
        no_namer: Label unknowns from the known classes only, without the layers distilled from a teacher.
        check: Image files, directories or globs on which the export must match the library. The default is a
            few sample images.
        overwrite: Write into a directory that is not empty, and replace a previous export there.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    import kindof

    result = kindof.export(
        model,
        out,
        size=size,
        taxonomy=taxonomy,
        text=join_text_options(text),
        namer=not no_namer,
        check=check,
        overwrite=overwrite,
        threads=threads,
    )
    image_count, detection_count, mismatch_count = result.agreement
    counts = detection_count - mismatch_count, detection_count, format_count(image_count, "image")
    log.info("It matches the library in %d of %d detections, on %s.", *counts)
    log.info("Try it: python %s photo.jpg", result.output_directory / "example.py")
