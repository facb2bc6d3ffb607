"""`kindof predict`."""

import json as json_format
import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

from kindof.cli.prompts import join_text_options, parse_example_options
from kindof.cli.reporting import format_count, report_errors
from kindof.system import distributed
from kindof.system.progress import log


def run_predict(
    source: list[str],
    /,
    *,
    model: str = "coco",
    out: Path | None = None,
    json: Path | None = None,
    threshold: float | None = None,
    text: list[str] | None = None,
    example: list[str] | None = None,
    classes: str | None = None,
    format: Literal["coco", "yolo", "voc", "label-studio"] | None = None,
    masks: bool = False,
    line_width: int | None = None,
    no_labels: bool = False,
    no_scores: bool = False,
    taxonomy: Path | None = None,
    profiles: bool = False,
    no_namer: bool = False,
    head: str | None = None,
    size: int | None = None,
    tiles: int = 1,
    crops: int = 0,
    precision: Literal["int8", "bf16", "fp32"] | None = None,
    device: str | None = None,
    pytorch: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    threads: int | None = None,
    stride: int = 1,
    appear_after: float = 0.2,
    leave_after: float = 2.0,
    timeout: float = 15.0,
) -> int:
    """Detect known and unknown objects. Without --out or --json, predictions go to standard output.

    Args:
        source: Images, videos, directories or globs; or one camera (camera:0) or rtsp:// URL.
        model: coco, voc, a model directory or a Hugging Face id.
        out: A directory for the annotated images and videos, and predictions.jsonl.
        json: A file for the predictions, as JSON Lines; - is standard output.
        threshold: The minimum score to report. The default is the model's; 0 gives the top 100 boxes.
        text: Also detect these names, as in penguin,jellyfish.
        example: Also detect what an image shows, as NAME=IMAGE or NAME=IMAGE@x0,y0,x1,y1. Can be repeated.
        classes: Keep only these classes or groups, as in person,animal.
        format: Write a data set for a labelling tool in --out, instead of annotated images.
        masks: Add SAM 2.1's mask for each box to the predictions, and to a COCO data set.
        line_width: The width of drawn boxes in pixels. The default is proportional to the image size.
        no_labels: Draw the boxes without their labels.
        no_scores: Draw the boxes without their scores or track ids.
        taxonomy: A YAML taxonomy that replaces the model's, to group classes and label unknowns.
        profiles: Give each detection's score at each level, in the JSON and, with --out, as a plot.
        no_namer: Label unknowns from the known classes only, without the layers distilled from a teacher.
        head: The class of the model's custom head, as module:Class.
        size: The input side length in pixels. The default is the model's.
        tiles: For small objects, also run on overlapping square tiles, this many along the longer side.
        crops: Run SigLIP 2 itself on this many of each image's best boxes, for more exact prompts and names.
        precision: The lowest precision. The default is the model's, which is int8 for a shipped one.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        pytorch: Run in eager PyTorch, without compiling.
        overwrite: Replace existing output.
        resume: Skip the unchanged images that the predictions file already has. If there is none, start one.
        threads: The maximum number of threads for the model and each video codec. The default is all cores.
        stride: In a video, process every Nth frame.
        appear_after: In a video, the seconds for which an object must be detected before it is reported.
        leave_after: In a video, the seconds for which an object must be undetected before its track ends.
        timeout: The seconds to wait for the next frame of a camera or a stream.
    """
    import kindof

    load_model = partial(kindof.Detector.load, model, size=size, tiles=tiles, head=head, taxonomy=taxonomy)
    load_model = partial(load_model, namer=not no_namer, precision=precision, device=device, threads=threads)
    to_stdout = str(json) == "-" or not (out or json)
    stream = None if sys.stdout.isatty() else sys.stdout  # a progress bar redirects `sys.stdout`

    def print_detections(detections: Any) -> None:
        print(json_format.dumps(detections.to_dict(profiles)), file=stream, flush=True)

    summary = kindof.predict(
        source,
        model=partial(load_model, crops=crops, compiled=not pytorch),
        out=out,
        json_file=None if to_stdout else json,
        threshold=threshold,
        text=join_text_options(text),
        examples=parse_example_options(example),
        classes=classes,
        format=format,
        masks=masks,
        line_width=line_width,
        labels=not no_labels,
        scores=not no_scores,
        profiles=profiles,
        overwrite=overwrite,
        resume=resume,
        stride=stride,
        appear_after=appear_after,
        leave_after=leave_after,
        timeout=timeout,
        each=print_detections if to_stdout else None,
    )
    if not distributed.is_main_process():
        return 0
    inputs = [format_count(summary.images, "image")] if summary.images or not summary.videos else []
    if summary.videos:
        inputs.append(f"{format_count(summary.frames, 'frame')} of {format_count(summary.videos, 'video')}")
    description = " and ".join(inputs)
    log.info("Found %d known and %d unknown objects in %s.", summary.known, summary.unknown, description)
    if out and (summary.images or summary.videos):
        log.info("The output is in %s", out.absolute())
    return report_errors(summary.problems, "Sources skipped or truncated")
