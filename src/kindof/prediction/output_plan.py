"""Resolves and validates the input and output paths of `predict` before the model is loaded."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from kindof.data.layout import normalize_file_name
from kindof.data.sources import LiveSource, find_images, is_video, parse_live_source, to_path_list
from kindof.data.writers import WRITERS, DatasetWriter
from kindof.errors import KindofError
from kindof.system import distributed
from kindof.system.filesystem import PathLike, check_output_files, list_files
from kindof.system.progress import log

PREDICTIONS_FILE = "predictions.jsonl"
_MAX_STEM_LENGTH = 100
_MAX_STEM_BYTES = 200
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png")


class OutputPlan(NamedTuple):
    images: list[Path]
    videos: list[Path | LiveSource]
    annotated_paths: dict[Path | LiveSource, Path]
    """Each source's annotated copy, or its copy in a data set. Empty without an output directory."""
    predictions_path: Path | None


def get_plot_path(annotated_path: Path) -> Path:
    """Return the path of the profile plot that accompanies `annotated_path`."""
    return annotated_path.with_suffix(".profiles.png")


def plan_outputs(
    sources: PathLike | Iterable[PathLike],
    out: PathLike | None,
    json_file: PathLike | None,
    overwrite: bool,
    resume: bool,
    format: str | None = None,
    masks: bool = False,
) -> OutputPlan:
    """Return the paths that `predict` reads and writes. Raise `KindofError` if its arguments conflict."""
    output_directory = None if out is None else Path(out).expanduser()
    predictions_path = output_directory and output_directory / PREDICTIONS_FILE
    if json_file is not None:
        predictions_path = Path(json_file).expanduser()
    if resume and overwrite:
        raise KindofError("--resume keeps existing output and --overwrite replaces it; give one of them")
    if resume and predictions_path is None:
        raise KindofError("--resume requires a predictions file; add --out or --json FILE")
    _check_dataset_options(format, masks, output_directory, predictions_path)
    writer = WRITERS[format] if format else None
    is_resuming = resume and predictions_path is not None and predictions_path.is_file()

    source_list = to_path_list(sources)
    live_source = next(filter(None, map(parse_live_source, source_list)), None)
    if live_source and len(source_list) > 1:
        raise KindofError(f"{live_source} is live and may never end; it must be the only source")
    files = [] if live_source else find_images(source_list, include_videos=True)
    annotated_paths: dict[Path | LiveSource, Path] = {}
    if output_directory and live_source:
        stem = "-".join(re.findall(r"[A-Za-z0-9]+", live_source.name))[:_MAX_STEM_LENGTH]
        annotated_paths[live_source] = output_directory / f"{stem}.mp4"
    elif output_directory:
        copy_directory = output_directory / writer.image_directory if writer else output_directory
        if is_resuming or (output_directory / PREDICTIONS_FILE).is_file():
            files = _exclude_previous_outputs(files, copy_directory)
        annotated_paths = assign_output_paths(files, copy_directory, is_dataset=writer is not None)

    images = [file for file in files if not is_video(file)]
    videos: list[Path | LiveSource] = [live_source] if live_source else [*filter(is_video, files)]
    if videos and (format or masks):
        raise KindofError(
            f"{videos[0]} is a video, and {'--format' if format else '--masks'} takes only images;"
            ' select those with a glob such as "**/*.jpg"'
        )
    if videos and (resume or distributed.get_world_size() > 1):
        raise KindofError(
            f"{videos[0]} is a video, which is tracked from its start by one process; run videos without"
            f' {"--resume" if resume else "torchrun"}, and select only images with a glob such as "**/*.jpg"'
        )
    copies = list(annotated_paths.values())
    outputs = [*copies, *filter(None, [predictions_path])]
    if writer and output_directory:
        outputs += _list_label_files(writer, output_directory, copies)
    elif annotated_paths:  # also without --profiles, because redrawing an image deletes its old plot
        outputs += [get_plot_path(annotated_paths[image]) for image in images]
    _check_outputs_are_not_inputs(files, outputs)
    check_output_files(outputs, overwrite or is_resuming)
    if writer and output_directory:
        _check_no_other_images(output_directory / writer.image_directory, copies)
    return OutputPlan(images, videos, annotated_paths, predictions_path)


def _check_dataset_options(
    format: str | None, masks: bool, output_directory: Path | None, predictions_path: Path | None
) -> None:
    if format is None:
        return
    if format not in WRITERS:
        raise KindofError(f"--format must be one of {', '.join(WRITERS)}, not {format!r}")
    if output_directory is None:
        raise KindofError("--format requires --out, the directory for the data set")
    if masks and format != "coco":
        raise KindofError(f"--format {format} has only boxes; use --format coco with --masks")
    if predictions_path and predictions_path.exists() and not predictions_path.is_file():
        raise KindofError(
            f"--format reads the predictions back, so {predictions_path} must be a regular file"
        )


def _list_label_files(writer: DatasetWriter, root: Path, copies: list[Path]) -> list[Path]:
    label_paths = [writer.get_label_path(root, path) for path in copies]
    return [*filter(None, label_paths), *(root / name for name in writer.index_files)]


def _check_no_other_images(image_directory: Path, copies: list[Path]) -> None:
    """Raise `KindofError` if the data set would include an image that this run does not label."""
    if image_directory.is_dir() and (others := set(list_files(image_directory)) - set(copies)):
        raise KindofError(
            f"{min(others)} is not from these sources, but would be in the data set; choose another --out"
        )


def _check_outputs_are_not_inputs(inputs: list[Path], outputs: list[Path]) -> None:
    """Raise `KindofError` if one of `outputs` is one of `inputs`, under any name."""
    outputs_by_key = {key: path for path in outputs for key in _list_identity_keys(path)}
    for file in inputs if outputs_by_key else ():
        for key in _list_identity_keys(file):
            if output := outputs_by_key.get(key):
                alias = "" if output == file else f" as {output}"
                raise KindofError(f"{file} would be both read and written{alias}; choose another output path")


def _list_identity_keys(path: Path) -> list[object]:
    """Return keys that are equal for two names of one existing file.

    Some case-insensitive file systems have no inode numbers, or a different one for each spelling.
    """
    try:
        stat = path.stat()
    except OSError:
        return []
    name = normalize_file_name(os.fspath(path.resolve()))
    return [name, (stat.st_dev, stat.st_ino)] if stat.st_ino else [name]


def _exclude_previous_outputs(files: list[Path], output_directory: Path) -> list[Path]:
    """Drop the `files` under `output_directory`, unless that would drop all. A link to one is an input."""
    resolved_directory = output_directory.resolve()
    remaining = [file for file in files if not file.parent.resolve().is_relative_to(resolved_directory)]
    if 0 < len(remaining) < len(files):
        log.info("Skipping the %d files already in %s.", len(files) - len(remaining), output_directory)
    return remaining or files


def assign_output_paths(
    files: Sequence[Path], output_directory: Path, is_dataset: bool
) -> dict[Path | LiveSource, Path]:
    """Map `files` to paths in `output_directory`, numbering colliding names.

    Annotated copies keep their subdirectories. A data set is flat, with unique stems, as most tools require.
    """
    absolute_paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100 (keeps a symlink's name)
    levels = zip(*(path.parent.parts for path in absolute_paths), strict=False)
    common_depth = max(1, len(list(takewhile(lambda names: len(set(names)) == 1, levels))))
    output_paths: dict[Path | LiveSource, Path] = {}
    used_keys: set[str] = set()
    copy_counts = Counter[str]()
    for file, absolute_path in zip(files, absolute_paths, strict=True):
        stem = "/".join([*absolute_path.parts[common_depth:-1], file.stem])
        suffix = ".mp4" if is_video(file) else ".jpg"
        if is_dataset:
            stem = os.fsencode(re.sub(r"[/\\\x00-\x1f]", "_", stem))[-_MAX_STEM_BYTES:].decode(
                errors="ignore"
            )
            stem = stem.lstrip(". ").rstrip() or "image"
            suffix = file.suffix.lower() if file.suffix.lower() in _PORTABLE_SUFFIXES else ".png"
        key_suffix = "" if is_dataset else suffix
        first_key = normalize_file_name(stem + key_suffix)
        name = stem
        while normalize_file_name(name + key_suffix) in used_keys:
            copy_counts[first_key] += 1
            name = f"{stem}-{copy_counts[first_key] + 1}"
        used_keys.add(normalize_file_name(name + key_suffix))
        output_paths[file] = output_directory / (name + suffix)
    return output_paths
