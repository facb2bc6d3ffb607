"""Text files that list the images of a split, as VOC and Darknet use them."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from kindof.data.dataset import RawSplit
from kindof.data.layout import DirectoryIndex, SplitReaders, parse_path, parse_split_role
from kindof.errors import translate_read_errors
from kindof.system.parsing import read_lines

_PROBE_LINE_COUNT = 20
_PROBE_CHARACTER_COUNT = 4096
_CLASS_FLAG = re.compile(r"\s(-1|0|1)$")  # ends each row of a per-class list
_DARKNET_SPLIT = re.compile(r"(\w+)\s*=\s*(.+\.txt)", re.IGNORECASE)


def find_image_sets(index: DirectoryIndex) -> dict[str, list[Path]]:
    """Return the lists under any `ImageSets` directory, by split name. Sibling VOC years share a name."""
    files_by_root: dict[Path, list[Path]] = defaultdict(list)
    for file in index.find_files(".txt"):
        if root := find_image_sets_root(file, index):
            files_by_root[root].append(file)
    files_by_split = defaultdict(list)
    for files in files_by_root.values():
        if any(file.parent.name.lower() == "main" for file in files):  # the others are for other VOC tasks
            files = [f for f in files if f.parent.name.lower() not in ("action", "layout", "segmentation")]
        first_directories: dict[str, Path] = {}
        for file in sorted(files, key=lambda file: file.parent.name.lower() != "main"):
            if name := _infer_image_set_name(file):
                if first_directories.setdefault(name, file.parent) != file.parent:
                    name = f"{file.parent.name}/{name}"
                files_by_split[name].append(file)
    return files_by_split


def find_image_sets_root(file: Path, index: DirectoryIndex) -> Path | None:
    """Return the parent of the `ImageSets` directory of `index` that contains `file`, if there is one."""
    parents = file.relative_to(index.root).parents
    return next((index.root / path.parent for path in parents if path.name.lower() == "imagesets"), None)


def find_image_lists(index: DirectoryIndex) -> dict[str, list[Path]]:
    """Return the image lists that a split word or Darknet's `.data` file names, by split name."""
    declared_names: dict[str, str] = {}
    for file in index.find_files(".data"):
        with translate_read_errors(file), file.open(errors="replace", encoding="utf-8") as stream:
            matches = _DARKNET_SPLIT.findall(stream.read(_PROBE_CHARACTER_COUNT))  # it may be a binary file
        declared_names |= {parse_path(path).name: key for key, path in matches}
    files_by_split = defaultdict(list)
    for file in index.find_files(".txt"):
        name = file.stem if parse_split_role(file.stem) else declared_names.get(file.name)
        if name and name != "names" and not index.has_image_stem(file.stem) and _lists_images(file, index):
            files_by_split[name].append(file)
    return files_by_split


def split_by_image_sets(readers: SplitReaders, index: DirectoryIndex) -> SplitReaders:
    """Return `readers` with the test and validation lists under `ImageSets` whose role no split has.

    The listed images leave the other splits.
    """
    missing_roles = {"val", "test"} - set(map(parse_split_role, readers))
    ids_by_split = {
        name: {id_ for file in files for _, row in read_lines(file) for id_ in list_row_ids(row)}
        for name, files in find_image_sets(index).items()
        if parse_split_role(name) in missing_roles
    }
    if not ids_by_split:
        return readers

    def read_samples(name: str, ids: set[str], keep_listed: bool) -> RawSplit:
        split = readers[name]()
        samples = [s for s in split.samples if _is_listed(s.path, ids) == keep_listed]
        return replace(split, samples=samples)

    sources = [name for name in readers if parse_split_role(name) not in ("val", "test")]
    held_out_ids = set().union(*ids_by_split.values())
    splits = readers | {name: partial(read_samples, name, held_out_ids, False) for name in sources}
    if len(sources) == 1:
        splits |= {name: partial(read_samples, sources[0], ids, True) for name, ids in ids_by_split.items()}
    return splits


def _is_listed(image: Path, ids: set[str]) -> bool:
    parts = image.with_suffix("").parts
    return any(str(Path(*parts[start:])) in ids for start in range(len(parts)))


def is_unlisted_split(name: str, image_lists: dict[str, list[Path]]) -> bool:
    """Return whether the directory split `name` is still a split, given the data set's `image_lists`."""
    role = parse_split_role(name)
    return not image_lists or (role is not None and role not in map(parse_split_role, image_lists))


def list_row_ids(row: str) -> list[str]:
    """Return the readings of a list's `row` as an image id: whole, less a class flag, or its last column."""
    texts = (row, _CLASS_FLAG.sub("", row).strip().strip('"'), row.split()[-1])
    names = [str(parse_path(text)) for text in texts]
    return list(dict.fromkeys(id_ for name in names for id_ in (name, name.rpartition(".")[0]) if id_))


def _infer_image_set_name(file: Path) -> str | None:
    """Return the split of `file`: `train` for the per-class list `cat_train.txt`, unless it is redundant."""
    prefix, _, split = file.stem.rpartition("_")
    if prefix and parse_split_role(split) and all(map(_CLASS_FLAG.search, _read_first_rows(file))):
        return None if file.with_stem(split).exists() else split
    return file.stem


def _lists_images(file: Path, index: DirectoryIndex) -> bool:
    ids = (id_ for row in _read_first_rows(file) for id_ in list_row_ids(row))
    return any(index.has_image_stem(parse_path(id_).name) for id_ in ids)


def _read_first_rows(file: Path) -> list[str]:
    return [row for _, row in islice(read_lines(file), _PROBE_LINE_COUNT)]
