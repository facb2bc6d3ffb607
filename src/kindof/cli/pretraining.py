"""`kindof pretrain`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kindof.cli.training import report_result
from kindof.system.allocator import retain_freed_memory


def run_pretrain(
    data: list[Path],
    /,
    *,
    out: Path,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    minutes: float | None = None,
    views: int | None = None,
    split: str | None = None,
    classes: str | None = None,
    taxonomy: Path | None = None,
    recipe: str = "default",
    proposals: Literal["sam", "detector", "none"] | None = None,
    unlabelled: list[str] | None = None,
    backbone: str | None = None,
    size: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> int:
    """Train a backbone and everything above it, for other models to start from.

    Args:
        data: COCO, VOC or YOLO data sets. Each needs to label only its own classes.
        out: The directory for the model.
        start: A transformer model to continue from, such as coco. The default is a stock DINOv2.
        minutes: The budget for labelling and training. Without --views, the default is 60.
        views: The budget in training views. With --minutes, the first limit that is reached ends training.
        split: The split to train on. The default is the train split.
        classes: Learn only these, as in cat,dog. Other objects are left unlabelled.
        taxonomy: A YAML file that groups the classes.
        recipe: default, or a YAML file based on it.
        proposals: Where to mine unknown objects from. The default is sam. With none, there is no namer.
        unlabelled: Image files, a directory or a glob with no labels, to mine in too. It can be repeated.
        backbone: The stock DINOv2: a Hugging Face id or a directory. The default is that of --from, or small.
        size: The model's input side length in pixels. The default is the recipe's.
        seed: The random seed for initial weights and views.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        resume: Continue the interrupted run in --out.
        overwrite: Replace the model in --out, once the new one is trained.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    import kindof

    retain_freed_memory()
    result = kindof.pretrain(
        data,
        out,
        start=start,
        minutes=minutes,
        views=views,
        split=split,
        classes=classes,
        taxonomy=taxonomy,
        recipe=recipe,
        proposals=proposals,
        unlabelled=unlabelled or (),
        backbone=backbone,
        size=size,
        seed=seed,
        device=device,
        resume=resume,
        overwrite=overwrite,
        threads=threads,
    )
    return report_result(result)
