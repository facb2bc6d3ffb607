"""`kindof discover`."""

import shlex
from functools import partial
from pathlib import Path
from typing import Literal

from kindof.cli.reporting import report_errors
from kindof.system import distributed
from kindof.system.progress import log

_MAX_LOGGED_GROUPS = 10


def run_discover(
    source: list[str],
    /,
    *,
    out: Path,
    model: str = "coco",
    kind: str | None = None,
    similarity: float = 0.6,
    min_size: int = 3,
    threshold: float | None = None,
    name_with: Literal["auto", "model", "siglip"] = "auto",
    size: int | None = None,
    device: str | None = None,
    pytorch: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> int:
    """Group the unknown objects of a collection, for naming. Run it again to resume, or to regroup.

    Args:
        source: Image files, directories, globs or data sets. A data set's labelled objects are omitted.
        out: A directory for the contact sheets, objects.csv and the COCO data set groups.json.
        model: coco, voc, a model directory or a Hugging Face id.
        kind: Keep only these groups of the taxonomy, as in animal,food.
        similarity: The cosine similarity threshold for clustering. 0.7 gives finer groups, 0.5 coarser ones.
        min_size: The minimum number of objects in a group.
        threshold: The minimum detection score. The default is the model's.
        name_with: What suggests each group's name. siglip is more exact, and downloads SigLIP 2.
        size: The input side length in pixels. The default is the model's.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        pytorch: Run in eager PyTorch, without compiling.
        overwrite: Replace groups.json and objects.csv even if they have been edited.
        threads: The maximum number of threads for the model. The default is all cores.
    """
    import kindof
    from kindof.discovery.outputs import COCO_FILE, SHEETS_DIRECTORY

    result = kindof.discover(
        source,
        out,
        model=partial(
            kindof.Detector.load, model, size=size, device=device, compiled=not pytorch, threads=threads
        ),
        kind=kind,
        similarity=similarity,
        min_size=min_size,
        threshold=threshold,
        name_with=name_with,
        overwrite=overwrite,
    )
    if not distributed.is_main_process():
        return 0
    counts = result.images, len(result.groups), len(result.rare), len(result.atypical)
    log.info("Images: %d; groups: %d; rare objects: %d; atypical known objects: %d.", *counts)
    for group in result.groups[:_MAX_LOGGED_GROUPS]:
        suggestion = f" ({group.suggested_name}?)" if group.suggested_name else ""
        log.info("  %s: %d of unknown %s%s", group.name, len(group.members), group.kind, suggestion)
    if result.groups or result.rare or result.atypical:
        log.info("The sheets are in %s", (out / SHEETS_DIRECTORY).absolute())
    if result.groups:
        command = shlex.join(["kindof", "serve", "--model", model, "--review", str(out)])
        log.info("To name the groups: %s", command)
        log.info(
            "Or rename them in %s, and give the directory to kindof learn.", (out / COCO_FILE).absolute()
        )
    else:
        qualifier = " of that kind" if kind else ""
        log.info("No unknown object recurs%s; try a lower --similarity or --threshold.", qualifier)
    return report_errors(result.problems)
