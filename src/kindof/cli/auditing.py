"""`kindof audit`."""

from functools import partial
from pathlib import Path
from typing import Literal

from kindof.cli.reporting import format_count, print_table, report_errors
from kindof.system.progress import log


def run_audit(
    data: Path,
    /,
    *,
    out: Path,
    model: str = "coco",
    split: str | None = None,
    format: Literal["coco", "yolo", "voc", "label-studio"] | None = None,
    threshold: float = 0.7,
    size: int | None = None,
    device: str | None = None,
    pytorch: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> int:
    """Rank what a data set's labels miss or get wrong, and write a corrected copy.

    Args:
        data: A COCO, VOC, YOLO or Label Studio data set. It is not modified.
        out: A directory for findings.jsonl, the contact sheets and the corrected copy.
        model: coco, voc, a model directory or a Hugging Face id. It need not know the classes.
        split: The split to audit. The default is the only one, or else the train split.
        format: The format of the corrected copy. The default is that of the data set.
        threshold: The minimum score of a finding that is applied to the corrected copy.
        size: The input side length in pixels. The default is the model's.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        pytorch: Run in eager PyTorch, without compiling.
        overwrite: Replace the audit in --out, including its corrected copy and review decisions.
        threads: The maximum number of threads for the model. The default is all cores.
    """
    import kindof

    result = kindof.audit(
        data,
        out,
        model=partial(
            kindof.Detector.load, model, size=size, device=device, compiled=not pytorch, threads=threads
        ),
        split=split,
        format=format,
        threshold=threshold,
        overwrite=overwrite,
    )
    rows = [[kind, str(count), str(result.applied_counts[kind])] for kind, count in result.counts.items()]
    print_table(["kind", "findings", "applied to the copy"], rows)
    message = "Audited %s. findings.jsonl, the sheets and the corrected copy are in %s"
    log.info(message, format_count(result.images, "image"), out.absolute())
    return report_errors(result.problems)
