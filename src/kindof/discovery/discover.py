"""`discover`: detect, cluster and rank the unknown objects of a collection, and write the outputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kindof.config.model_spec import MEMORY_FILE
from kindof.data import find_images, to_path_list
from kindof.discovery import outliers, outputs
from kindof.discovery.clustering import find_groups, suggest_kind
from kindof.discovery.labelled import omit_labelled_instances, read_labelled_sources
from kindof.discovery.naming import NameSource, check_name_source, suggest_names
from kindof.discovery.results import DetectedInstance, Discovery, Group
from kindof.discovery.sheets import draw_sheets
from kindof.discovery.static_objects import merge_static_objects
from kindof.discovery.store import get_store_path, open_store, update_store
from kindof.errors import KindofError
from kindof.inference.batch import ModelLike, load_detector
from kindof.model.feature_memory import FeatureMemory
from kindof.portable.box_ops import Floats
from kindof.portable.postprocess import check_threshold
from kindof.system.distributed import run_on_main_process
from kindof.system.filesystem import PathLike
from kindof.system.progress import log
from kindof.taxonomy import OBJECT, find_names


def discover(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    model: ModelLike = "coco",
    kind: str | Iterable[str] | None = None,
    similarity: float = 0.6,
    min_size: int = 3,
    threshold: float | None = None,
    name_with: NameSource = "auto",
    overwrite: bool = False,
) -> Discovery:
    """Group a collection's unknown objects by appearance. Detections stored in `out` are reused.

    Under `torchrun` the images are sharded, the main process writes, and every process gets the result.

    Args:
        sources: Image files, directories, globs and data sets. A data set's labelled objects are omitted.
        out: The directory for the sheets, `objects.csv`, the COCO data set `groups.json` and the store.
        model: A `Detector`, what `Detector.load` takes, or a function that loads one after validation.
        kind: Keep only objects in these taxonomy groups, as in `animal,food`.
        similarity: The minimum mean cosine similarity, from 0 to 1. Higher values give finer groups.
        min_size: The minimum number of objects in a group.
        threshold: As for `Detector.predict`.
        name_with: What suggests each group's name: `model`, its semantic embeddings, or `siglip`, SigLIP 2 on
            a few crops. `auto` adds SigLIP 2 for the first groups of a large collection, if it is downloaded.
        overwrite: Replace `groups.json` and `objects.csv` even if they have been edited.

    Raises:
        KindofError: An argument is invalid, no image is readable, or `out` has edits or unrelated files.
    """
    check_threshold(threshold)
    if not 0 < similarity < 1:
        raise KindofError(f"--similarity must be between 0 and 1, not {similarity}")
    if min_size < 1:
        raise KindofError(f"--min-size must be 1 or more, not {min_size}")
    check_name_source(name_with)
    output_directory = Path(out).expanduser()
    image_sources, samples = run_on_main_process(lambda: read_labelled_sources(to_path_list(sources)))
    paths = run_on_main_process(lambda: outputs.exclude_previous_outputs(find_images(image_sources)))
    run_on_main_process(lambda: outputs.check_output_directory(output_directory, overwrite))
    detector = load_detector(model)
    config = detector.spec.discovery
    if not detector.spec.recipe.has_backbone_embeddings:
        raise KindofError("discover compares DINOv2 features, which this model lacks; give another --model")
    available_kinds = [*detector.taxonomy.groups, OBJECT]
    kinds = None if kind is None else set(find_names(kind, available_kinds, "the taxonomy's groups"))
    has_memory = (detector.model_directory / MEMORY_FILE).exists()
    memory = FeatureMemory.load(detector.model_directory) if has_memory else None
    if memory is None:
        log.info("This model stores no exemplars, so atypical known objects will not be listed.")

    min_score = 0.0  # of a clear detection
    grows_groups = detector.spec.recipe.has_query_decoder  # its threshold only cuts one ranked list
    if grows_groups and threshold is None:
        min_score = detector.spec.thresholds.unknown
        threshold = config.weak_score_fraction * min_score
    store_path = get_store_path(output_directory / outputs.PASSES_DIRECTORY, detector, threshold)
    images, errors = update_store(store_path, paths, detector, threshold)
    if not images:
        raise KindofError(f"no image could be read; {errors[0]}")

    def is_requested(path: Sequence[str]) -> bool:
        return kinds is None or not kinds.isdisjoint(path)

    def build_discovery(instances: list[DetectedInstance], embeddings: Floats) -> Discovery:
        unknown_rows = [row for row, instance in enumerate(instances) if not instance.detection.known]
        unknowns = [instances[row] for row in unknown_rows]
        unknown_embeddings = embeddings[unknown_rows]
        is_clear = np.array([instance.detection.score >= min_score for instance in unknowns], dtype=bool)
        group_rows, ungrouped_rows = find_groups(
            unknowns, unknown_embeddings, similarity, min_size, config, is_clear if grows_groups else None
        )
        groups: list[Group] = []
        for rows in group_rows:
            members = [unknowns[row] for row in rows]
            kind_path = suggest_kind([member.detection for member in members], config.min_kind_score)
            if is_requested(kind_path):
                groups.append(Group(f"group {len(groups) + 1}", kind_path, members))
        ungrouped_rows = [row for row in ungrouped_rows if is_requested(unknowns[row].detection.path)]
        rare = outliers.find_rare(unknowns, unknown_embeddings, ungrouped_rows, config)
        atypical = []
        if memory is not None:
            known_rows = [row for row, instance in enumerate(instances) if instance.detection.known]
            known_rows = [row for row in known_rows if instances[row].detection.score >= min_score]
            known_rows = [row for row in known_rows if is_requested(instances[row].detection.path)]
            knowns = [instances[row] for row in known_rows]
            atypical = outliers.find_atypical(knowns, embeddings[known_rows], memory, detector.spec)
        return Discovery(len(images), groups, rare, atypical, errors)

    def group_and_write() -> Discovery:
        with open_store(store_path) as store:
            instances, embeddings = store.read_instances(images, detector.spec.backbone.width)
        instances, embeddings = omit_labelled_instances(instances, embeddings, samples, detector.classes)
        instances, embeddings = merge_static_objects(instances, embeddings, config)
        discovery = build_discovery(instances, embeddings)
        with open_store(store_path) as store:
            discovery = replace(
                discovery, groups=suggest_names(discovery.groups, store, name_with, len(images))
            )
        sheets = draw_sheets(discovery)
        outputs.check_output_directory(output_directory, overwrite)  # it may have changed meanwhile
        outputs.write_outputs(output_directory, discovery, sheets)
        return discovery

    return run_on_main_process(group_and_write)
