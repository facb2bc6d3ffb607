"""YOLO text labels, with a `data.yaml` or with a class name list as LabelImg and CVAT write it."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from kindof.data import layout
from kindof.data.dataset import Annotation, RawSample, RawSplit
from kindof.data.formats.yolo_classes import ClassList, check_notes_agree, find_class_list
from kindof.data.formats.yolo_rows import RowLayout, infer_row_layout, parse_box, parse_numbers
from kindof.data.layout import DataFormat, DirectoryIndex, SplitReaders, normalize_file_name, parse_path
from kindof.data.split_lists import find_image_lists, is_unlisted_split
from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.portable.image_io import IMAGE_SUFFIXES
from kindof.system.parsing import MAX_DOCUMENT_BYTES, read_lines, read_yaml
from kindof.system.progress import log

_YAML_SUFFIXES = (".yaml", ".yml")
_LAYOUT_PROBE_ROW_COUNT = 1000


class _YoloConfig(BaseModel):
    names: list[str] | dict[NonNegativeInt, str]
    path: str = ""
    kpt_shape: list[int] | None = None  # empty for polygons that look like poses


def _find_directory_splits(index: DirectoryIndex) -> SplitReaders:
    images = index.find_files(*IMAGE_SUFFIXES)
    text_stems = {file.stem for file in index.find_files(".txt")}
    if index.find_files(".xml") and not any(image.stem in text_stems for image in images):
        return {}  # VOC data that includes a class name list
    configs = [file for file in index.find_files(*_YAML_SUFFIXES) if _has_names_key(file)]
    configs = [file for file in configs if file.stem == "data"] or configs
    if len(configs) > 1:
        raise KindofError(f"{index.root} has several data sets; choose from {format_truncated_list(configs)}")
    if configs:
        return _find_file_splits(configs[0])

    class_list = find_class_list(index)
    return _find_undeclared_splits(index, partial(_read_labels, class_list=class_list)) if class_list else {}


def _find_undeclared_splits(index: DirectoryIndex, read: Callable[[list[Path]], RawSplit]) -> SplitReaders:
    """Return the splits that the image lists and the directory names of `index` define."""

    def read_lists(files: list[Path]) -> RawSplit:
        listed = [image for file in files for image in _read_image_list(file, [index.root], index)]
        return read(listed)

    image_lists = find_image_lists(index)
    readers: SplitReaders = {name: partial(read_lists, files) for name, files in image_lists.items()}
    images_by_split = defaultdict(list)
    for image in index.find_files(*IMAGE_SUFFIXES):
        images_by_split[layout.infer_split_name(image, index.root)].append(image)
    for name, paths in images_by_split.items():
        if is_unlisted_split(name, image_lists):
            readers[name] = partial(read, paths)
    return readers


def _find_file_splits(file: Path) -> SplitReaders:
    if file.suffix.lower() not in _YAML_SUFFIXES:
        return {}
    content = read_yaml(file)
    with translate_read_errors(file):
        if not isinstance(content, dict):
            raise ValueError("not a YOLO data.yaml, which has the keys names and train")
        config = _YoloConfig.model_validate(content)
    names = config.names
    class_names = dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))
    check_notes_agree(file, class_names)
    roots = [file.parent / parse_path(config.path), file.parent]
    read_labels = partial(_read_labels, class_list=ClassList(file, [class_names]), kpt_shape=config.kpt_shape)

    def list_test_images() -> set[Path]:
        paths = [_resolve_path(str(entry), roots) for entry in entries_by_split.get("test", [])]
        return {image for path in paths if path and path.is_file() for image in _read_image_list(path, roots)}

    def read_split(key: str) -> RawSplit:
        images = []
        errors = []
        for entry in entries_by_split[key]:
            path = _resolve_entry(entry, file, roots)
            if path.is_dir():
                index = DirectoryIndex(path)
                images += _list_split_images(index, key, list_test_images)
                errors += index.errors
            else:
                images += _read_image_list(path, roots)
        return replace(read_labels(images), errors=errors, index_file=file)

    entries_by_split: dict[str, list[object]] = {}
    for key, value in content.items():
        is_split = layout.parse_split_role(key) or (isinstance(value, str) and value.endswith(".txt"))
        # Roboflow names a test directory even if it has exported none.
        is_absent = key == "test" and isinstance(value, str) and not _is_exported(_resolve_path(value, roots))
        if is_split and value not in ("", "null", "~") and not is_absent:
            entries_by_split[key] = value if isinstance(value, list) else [value]
    if not entries_by_split:  # supervision writes only the names
        index = DirectoryIndex(file.parent)
        has_labels = any(index.has_image_stem(path.stem) for path in index.find_files(".txt"))
        return _find_undeclared_splits(index, read_labels) if has_labels else {}
    if "test" not in map(layout.parse_split_role, entries_by_split) and (path := _find_test_split(roots)):
        entries_by_split["test"] = [str(path)]
    return {key: partial(read_split, key) for key in entries_by_split}


def _is_exported(path: Path | None) -> bool:
    """Return whether `path` is anything but absent or an empty directory."""
    if path is None or not path.is_dir():
        return path is not None
    index = DirectoryIndex(path)
    return bool(index.files or index.unreadable_paths)


def _find_test_split(roots: list[Path]) -> Path | None:
    """Return a labelled `test` directory or a `test.txt` in `roots` or their `images` directories."""
    index_directory = cache(_index_directory)
    for directory in (parent for root in roots for parent in (root, root / "images")):
        for name in sorted(os.listdir(directory)) if os.access(f"{directory}/.", os.R_OK) else []:  # noqa: PTH208
            path = directory / name
            if name.lower() == "test.txt":
                images = _read_image_list(path, roots)
            elif layout.parse_exact_role(name) == "test":
                images = DirectoryIndex(path).find_files(*IMAGE_SUFFIXES)
            else:
                continue
            if any(_find_label_file(image, index_directory) for image in images):
                return path
    return None


def _list_split_images(
    index: DirectoryIndex, split: str, list_test_images: Callable[[], set[Path]]
) -> list[Path]:
    """Return the images of `index`. A train `split` omits a nested `test` directory and a test list."""
    images = index.find_files(*IMAGE_SUFFIXES)
    if layout.parse_split_role(split) != "train":
        return images
    test_images = list_test_images()
    images = [image for image in images if image not in test_images] or images
    depth = len(index.root.parts)
    return [image for image in images if "test" not in map(layout.parse_exact_role, image.parts[depth:-1])]


def _has_names_key(file: Path) -> bool:
    with translate_read_errors(file), file.open("rb") as stream:
        return bool(re.search(rb"\bnames['\"]?\s*:", stream.read(MAX_DOCUMENT_BYTES).replace(b"\0", b"")))


def _resolve_path(text: str, roots: list[Path]) -> Path | None:
    """Resolve the path `text`, or else its longest existing suffix, against `roots`."""
    path = parse_path(text)
    split_indices = [index for index, part in enumerate(path.parts) if layout.parse_exact_role(part)]
    last_start = max(split_indices, default=len(path.parts) - 1)  # a suffix includes the split's directory
    shortened = [Path(root, *path.parts[start:]) for start in range(1, last_start + 1) for root in roots]
    candidates = [root / path for root in roots] + shortened
    if path.parts[:1] == ("..",):  # Roboflow's `../train` means `train`, even if `../train` exists
        candidates = shortened[: len(roots)] + candidates
    return next(filter(os.path.lexists, candidates), None)


def _resolve_entry(entry: object, config_file: Path, roots: list[Path]) -> Path:
    if not isinstance(entry, str):
        raise KindofError(f"{config_file}: a split must be a directory, an image list, or a list of those")
    path = _resolve_path(entry, roots)
    if path is None:
        raise KindofError(f"{config_file}: '{entry}' is not in {config_file.parent}; correct the path")
    if path == Path(path.anchor):
        raise KindofError(f"{config_file}: '{entry}' is the file system root; write . for this directory")
    return path


def _read_image_list(file: Path, roots: list[Path], index: DirectoryIndex | None = None) -> list[Path]:
    """Return the images that `file` lists. A path is under `roots`, or else is looked up in `index`."""
    names = [parse_path(line) for _, line in read_lines(file)]
    listed_directories = layout.collect_directory_suffixes(names)
    roots = [file.parent, *roots]

    @cache
    def resolve_directory(directory: str) -> Path | None:
        return _resolve_path(directory, roots)

    images = []
    for name in names:
        path = _resolve_path(str(name), roots)
        directory = resolve_directory(str(name.parent))
        if path and directory and name.parent.name and path.parent.name != name.parent.name:
            path = directory / name.name  # its directory exists, so the match is a namesake
        if path is None and index:
            has_suffix = name.suffix.lower() in IMAGE_SUFFIXES
            path = index.find_image(
                name if has_suffix else parse_path(f"{name}.jpg"), file, listed_directories
            )
        images.append(path or (directory / name.name if directory else file.parent / name))
    return images


def _find_label_file(image: Path, index_directory: Callable[[Path], dict[str, str]]) -> Path | None:
    """Find the label file of `image` in the parallel `labels` directory, or else next to `image`."""
    directories = image.parent.parts
    file_name = f"{image.stem}.txt"
    candidates = [(image.parent, [file_name])]
    for depth, directory in enumerate(directories):
        if directory.lower() in ("images", "jpegimages"):
            label_parts = ["labels", *directories[depth + 1 :], file_name]
            candidates.insert(0, (Path(*directories[:depth]), label_parts))
    for path, parts in candidates:
        for part in parts:
            entries = index_directory(path)
            path /= entries.get(part) or entries.get(normalize_file_name(part), part)
        if os.path.lexists(path):  # reading a dangling symlink raises
            return path
    return None


def _index_directory(directory: Path) -> dict[str, str]:
    """Map the exact and the normalized name of each entry of `directory` to its exact name."""
    try:
        names = [path.name for path in directory.iterdir()]
    except (OSError, ValueError) as error:
        is_absent = not os.path.lexists(directory) or isinstance(error, NotADirectoryError)
        if is_absent:
            return {}
        raise KindofError(layout.describe_unreadable_directory(directory)) from error
    return {normalize_file_name(name): name for name in names} | {name: name for name in names}


def _read_labels(images: list[Path], class_list: ClassList, kpt_shape: list[int] | None = None) -> RawSplit:
    index_directory = cache(_index_directory)
    label_files = {image: _find_label_file(image, index_directory) for image in images}
    files = list(dict.fromkeys(filter(None, label_files.values())))
    if images and not files:
        raise KindofError(f"no label file for any image, such as {images[0]}; put labels/ next to images/")
    row_layout = _select_row_layout(files, kpt_shape)
    rows_by_file: dict[Path | None, list[tuple[float, tuple[float, ...]]]] = defaultdict(list)
    first_locations: dict[float, str] = {}
    for file, location, (class_id, *values) in _iterate_rows(files):
        with translate_read_errors(location):
            rows_by_file[file].append((class_id, parse_box(values, row_layout)))
        first_locations.setdefault(class_id, location)
    names = class_list.select_numbering(set(first_locations))
    for class_id, location in first_locations.items():
        if class_id not in names:
            raise KindofError(f"{location}: class {class_id:g} is not among the {len(names)} declared names")

    has_empty_files = len(rows_by_file) < len(files)
    unlabelled = _find_unlabelled_images(label_files, has_empty_files, class_list.file)
    samples = []
    for image in images:
        if image not in unlabelled:
            annotations = [Annotation(names[int(id_)], box) for id_, box in rows_by_file[label_files[image]]]
            samples.append(RawSample(image, annotations, is_normalized=True, label_file=label_files[image]))
    if empty_count := sum(not sample.annotations for sample in samples):
        log.info("%d of %d images have a missing or empty label file: no objects.", empty_count, len(samples))
    class_ids: dict[str, int | str] = {name: id_ for id_, name in names.items()}
    return RawSplit(samples, list(names.values()), class_ids=class_ids)


def _iterate_rows(files: Iterable[Path]) -> Iterator[tuple[Path, str, list[float]]]:
    """Yield the file, the location for error messages, and the numbers of each row of `files`."""
    for file in files:
        for line_number, line in read_lines(file):
            location = f"{file}, line {line_number}"
            with translate_read_errors(location):
                numbers = parse_numbers(line)
            yield file, location, numbers


def _select_row_layout(files: list[Path], kpt_shape: list[int] | None) -> RowLayout:
    if kpt_shape is not None:
        return "pose" if kpt_shape else "shape"
    rows = list(islice(_iterate_rows(files), _LAYOUT_PROBE_ROW_COUNT))
    with translate_read_errors(rows[0][1] if rows else ""):
        return infer_row_layout([numbers[1:] for _, _, numbers in rows])


def _find_unlabelled_images(
    label_files: dict[Path, Path | None], has_empty_files: bool, class_file: Path
) -> set[Path]:
    """Return the images without a label file, if the export does not mean them as background.

    Raises:
        KindofError: At least half of the images have no label file, and no empty one shows what that means.
    """
    missing = [image for image, file in label_files.items() if not file and os.path.exists(image)]  # noqa: PTH110
    is_widespread = len(missing) > 1 and 2 * len(missing) >= len(label_files)
    # Labelling tools write an empty file for an empty image. With a data.yaml, it is optional.
    is_from_labelling_tool = has_empty_files and class_file.suffix.lower() not in _YAML_SUFFIXES
    is_from_label_studio = class_file.with_name("notes.json").exists()
    names = format_truncated_list(missing, 3)
    summary = f"{len(missing)} of {len(label_files)} images have no label file"
    if missing and (is_from_labelling_tool or is_from_label_studio or (has_empty_files and is_widespread)):
        log.warning("%s, and are not used: %s. An empty label file marks an image as empty.", summary, names)
        return set(missing)
    if is_widespread:
        raise KindofError(
            f"{summary}: {names}; if they have no objects, give each an empty label file;"
            " if they are not labelled yet, move them out of the data set"
        )
    return set()


FORMAT = DataFormat("YOLO labels and their data.yaml", _find_directory_splits, _find_file_splits)
