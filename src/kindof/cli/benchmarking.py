"""`kindof benchmark`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from kindof.cli.reporting import create_console, print_table, report_errors
from kindof.system import distributed
from kindof.system.progress import log


def run_benchmark(
    name: Literal["m-owodb", "s-owodb", "lvis"],
    /,
    *,
    data: Path,
    out: Path,
    recipe: str = "default",
    start: Annotated[str | None, Parameter(name="--from")] = None,
    train_images: int | None = None,
    tasks: str | None = None,
    depths: str | None = None,
    seeds: str = "0",
    protocol: Literal["standard", "published"] = "standard",
    namer: bool = False,
    lists: Path | None = None,
    backbone: str | None = None,
    size: int | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> int:
    """Train and score an open-world benchmark. Run it again to resume.

    Args:
        name: The benchmark to run.
        data: A directory that contains coco; for m-owodb also voc or VOCdevkit, and for lvis also lvis.
        out: The directory for the models and the results.
        recipe: default, strict, transformer, unfrozen, taro, prob, tapm, or a YAML file.
            `kindof recipe` prints one to copy.
        start: The model for Task 1, which has seen no label of a later task, or none. The default is voc
            for m-owodb with the transformer recipe, and otherwise none.
        train_images: Train each task on at most this many of its images. The default is all.
        tasks: The tasks to score, as in 1,2. Preceding tasks are trained too. The default is all.
        depths: For lvis, the depths of taxonomy to train a model with. The default is 3,5.
        seeds: The random seeds, with one run each, as in 0,1,2.
        protocol: published reproduces the evaluator of the papers.
        namer: Also label unknowns with the namer, which makes the result teacher-assisted.
        lists: The directory of the official image lists, to use instead of the data's own splits.
        backbone: A Hugging Face id or a directory. The default is the recipe's.
        size: The input side length in pixels. The default is the recipe's.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    from kindof import benchmarking

    summary = benchmarking.benchmark(
        name,
        data,
        out,
        recipe=recipe,
        start=start,
        train_images=train_images,
        tasks=tasks,
        depths=depths,
        seeds=seeds,
        protocol=protocol,
        namer=namer,
        lists=lists,
        backbone=backbone,
        size=size,
        device=device,
        threads=threads,
    )
    if not distributed.is_main_process():
        return 0
    (_, *headers), *rows = summary.format_rows("\n")
    console = create_console()
    console.print(summary.title, style="bold", soft_wrap=True)
    print_table(["", *headers], rows)
    console.print("\n".join(summary.notes), soft_wrap=True)
    log.info("The results are in %s", out.absolute())
    return report_errors(summary.problems)
