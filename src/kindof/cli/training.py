"""`kindof train`, `kindof learn` and `kindof recipe`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from kindof.cli.reporting import report_errors
from kindof.system.progress import log

if TYPE_CHECKING:
    from kindof.training import TrainingResult


def run_train(
    data: list[Path],
    /,
    *,
    out: Path,
    split: str | None = None,
    classes: str | None = None,
    taxonomy: Path | None = None,
    recipe: str = "default",
    proposals: str | None = None,
    unlabelled: list[str] | None = None,
    show_mined: Path | None = None,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    backbone: str | None = None,
    epochs: int | None = None,
    size: int | None = None,
    seed: int | None = None,
    cache_gb: float = 20,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> int:
    """Train a model.

    Args:
        data: COCO, VOC or YOLO data sets: directories, or their JSON or YAML files.
        out: The directory for the model.
        split: The split to train on. The default is the train split.
        classes: Learn only these, as in cat,dog. Other objects are left unlabelled.
        taxonomy: A YAML file that groups the classes.
        recipe: default, strict, transformer, unfrozen, taro, prob, tapm, or a YAML file.
            `kindof recipe` prints one to copy.
        proposals: Where to mine unknown objects from: detector (the default), sam, freesolo,
            selective-search, a COCO results file, or none.
        unlabelled: Image files, a directory or a glob with no labels, to mine in too. It can be repeated.
        show_mined: A directory to draw the mined boxes in.
        start: The initial model, whose classes are replaced, or none. The default is coco for the transformer
            recipe, and otherwise none. none, or a strict model, makes the default recipe strict.
        backbone: A Hugging Face id or a directory: a DINOv2 or, for a paper's recipe, a ResNet. The default
            is the recipe's, or that of --from. Without --from, it makes the default recipe strict.
        epochs: Passes over the data. The default is auto: at least 4, and more for a small data set.
        size: The input side length in pixels. The default is the recipe's, which a transformer model
            raises for small objects.
        seed: The random seed for initial weights, mosaics and batch order.
        cache_gb: The maximum size of the feature cache. Features that do not fit are recomputed.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        resume: Continue the interrupted run in --out.
        overwrite: Replace the model in --out, once the new one is trained.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    import kindof

    result = kindof.train(
        data,
        out,
        split=split,
        classes=classes,
        taxonomy=taxonomy,
        recipe=recipe,
        proposals=proposals,
        unlabelled=unlabelled or (),
        show_mined=show_mined,
        start=start,
        backbone=backbone,
        epochs=epochs,
        size=size,
        seed=seed,
        cache_gb=cache_gb,
        device=device,
        resume=resume,
        overwrite=overwrite,
        threads=threads,
    )
    return report_result(result)


def run_learn(
    data: list[Path],
    /,
    *,
    model: str,
    out: Path,
    split: str | None = None,
    classes: str | None = None,
    taxonomy: Path | None = None,
    replay: list[str] | None = None,
    check: Path | None = None,
    max_loss: float = 5,
    head: str | None = None,
    proposals: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    cache_gb: float = 20,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> int:
    """Add classes to a model, or more examples of its classes, without the data that it was trained on.

    Args:
        data: COCO, VOC or YOLO data sets, or a directory from discover. They need label only what is to be
            learned. Boxes labelled dismiss are learned as objects to suppress.
        model: coco, voc, a model directory or a Hugging Face id. It is not modified.
        out: The directory for the new model.
        split: The split to learn from. The default is the train split.
        classes: Learn only these, as in cat,dog.
        taxonomy: A YAML file that groups the old classes and the new. The default is the model's taxonomy.
        replay: The data sets of previous tasks, or none. Optional only for strict and transformer models.
        check: A labelled data set on which to compare the old and the new model, besides the stored
            exemplars.
        max_loss: The points of AP50 that old classes may lose, on average and each. Above it, no
            model is written.
        head: The class of the model's custom head, as module:Class.
        proposals: With --replay, where to mine in the new and old images. The default is the model's.
        epochs: Passes over the new data. The default is 2, and more for a few images, or the schedule's.
        seed: The random seed for initial weights, mosaics and batch order.
        cache_gb: The maximum size of the feature cache. Features that do not fit are recomputed.
        device: cpu, cuda, cuda:N or mps. The default is a GPU if there is one.
        resume: Continue the interrupted run in --out.
        overwrite: Replace the model in --out, once the new one is trained.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    import kindof

    result = kindof.learn(
        data,
        out,
        model=model,
        split=split,
        classes=classes,
        taxonomy=taxonomy,
        replay=replay or (),
        check=check,
        max_loss=max_loss,
        head=head,
        proposals=proposals,
        epochs=epochs,
        seed=seed,
        cache_gb=cache_gb,
        device=device,
        resume=resume,
        overwrite=overwrite,
        threads=threads,
    )
    return report_result(result)


def run_recipe(name: str = "default", /) -> None:
    """Print a shipped recipe, to copy, change and give as --recipe.

    Args:
        name: default, strict, transformer, unfrozen, taro, prob or tapm. default is transformer.
    """
    from kindof.config import Recipe

    print(Recipe.read_shipped_yaml(name), end="")


def report_result(result: "TrainingResult") -> int:
    if "map" in result.spec.validation:
        log.info("Validation mAP at IoU 0.5: %.1f", result.spec.validation["map"])
    log.info("The model is in %s", result.folder.absolute())
    return report_errors(result.problems)
