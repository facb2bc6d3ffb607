"""`kindof eval`."""

import json as json_format
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rich.table import Column, Table

from kindof.cli.prompts import join_text_options, parse_example_options
from kindof.cli.reporting import create_console, print_table, report_errors
from kindof.errors import KindofError
from kindof.system import distributed

if TYPE_CHECKING:
    from kindof.evaluation import Report


def run_eval(
    data: Path,
    /,
    *,
    model: str | None = None,
    predictions: Path | None = None,
    classes: str | None = None,
    text: list[str] | None = None,
    example: list[str] | None = None,
    split: str | None = None,
    protocol: Literal["standard", "published"] = "standard",
    against: str | None = None,
    json: Path | None = None,
    report: Path | None = None,
    taxonomy: Path | None = None,
    no_namer: bool = False,
    head: str | None = None,
    previous: str | None = None,
    threshold: float | None = None,
    size: int | None = None,
    tiles: int = 1,
    crops: int = 0,
    precision: Literal["int8", "bf16", "fp32"] | None = None,
    device: str | None = None,
    threads: int | None = None,
    pytorch: bool = False,
    overwrite: bool = False,
) -> int:
    """Score a model, or any detector's predictions file, on a data set.

    Args:
        data: A COCO, VOC or YOLO data set.
        model: coco, voc, a model directory or a Hugging Face id.
        predictions: A JSON Lines file to score instead of a model. Needs --classes.
        classes: The known classes, as in cat,dog. Every other object is unknown.
        text: Names that the model detects by prompt, which are scored as known classes.
        example: The same by example, as for predict.
        split: The default is the test split, else the validation split, else the model's held-out images.
        protocol: published reproduces the evaluator of the papers.
        against: Another run's predictions file, or a model. Gives the differences, with 95% intervals.
        json: A file for the results; - is standard output.
        report: A directory for index.html: a page with the confusion matrix, curves and worst images.
        taxonomy: The tree to label unknowns with and score by. The default is the model's or the shipped.
        no_namer: Label unknowns from the known classes only, without the layers distilled from a teacher.
        head: The class of the model's custom head, as module:Class.
        previous: The known classes of previous tasks, for previous and current mAP at IoU 0.5.
        threshold: The minimum score of a displayed box, as for predict. It does not affect AP.
        size: The input side length in pixels. The default is the model's.
        tiles: For small objects, also run on overlapping square tiles, this many along the longer side.
        crops: Run SigLIP 2 itself on this many of each image's best boxes, for more exact prompts and names.
        precision: The lowest precision. The default is the model's, which is int8 for a shipped one.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        threads: The maximum number of threads for the model. The default is all cores.
        pytorch: Run in eager PyTorch, without compiling.
        overwrite: Replace the --json file and the --report page.
    """
    import kindof
    from kindof.evaluation.evaluate import is_predictions_file
    from kindof.system.filesystem import check_output_files, write_atomically

    if json and str(json) != "-":
        distributed.run_on_main_process(lambda: check_output_files([json], overwrite))
    load_model = partial(kindof.Detector.load, size=size, tiles=tiles, taxonomy=taxonomy, namer=not no_namer)
    load_model = partial(
        load_model, precision=precision, device=device, threads=threads, compiled=not pytorch
    )
    prompts = join_text_options(text), parse_example_options(example)
    detector = None if model is None else load_model(model, head=head, crops=crops)
    if any(prompts):
        if detector is None:
            raise KindofError("--text and --example prompt a model; give --model")
        detector = detector.with_prompts(*prompts)
    result = kindof.evaluate(
        data,
        model=detector,
        predictions=predictions,
        classes=classes,
        split=split,
        protocol=protocol,
        against=against if against is None or is_predictions_file(against) else load_model(against),
        taxonomy=taxonomy,
        previous=previous,
        threshold=threshold,
        report=report,
        overwrite=overwrite,
    )
    if not distributed.is_main_process():
        return 0
    content = json_format.dumps(result.to_dict(), indent=1)
    if str(json) == "-":
        print(content)
    else:
        if json:
            with write_atomically(json) as temporary_path:
                temporary_path.write_text(content + "\n")
        _print_report(result)
    return report_errors(result.problems)


def _print_report(report: "Report") -> None:
    from kindof.evaluation import report as text

    print_table(text.CLASS_HEADERS, text.format_class_rows(report.metrics), text_columns=(0, 1))
    summary = Table("", Column(justify="right"), box=None, show_header=False)
    for row in text.format_metric_rows(report.metrics):
        summary.add_row(*row)
    console = create_console()
    console.print(text.format_heading(report), style="bold", soft_wrap=True)
    console.print(summary)
    if report.against:
        print_table(text.DIFFERENCE_HEADERS, text.format_difference_rows(report.against))
