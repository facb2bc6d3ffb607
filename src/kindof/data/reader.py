"""Format detection and split selection for a data set path."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from kindof.data.dataset import Dataset, RawSplit, validate_split
from kindof.data.formats import load_formats
from kindof.data.layout import (
    DEFAULT_SPLIT,
    DirectoryIndex,
    SplitReaders,
    describe_unreadable_directory,
    parse_exact_role,
    parse_split_role,
)
from kindof.data.split_lists import split_by_image_sets
from kindof.errors import KindofError
from kindof.system.filesystem import PathLike
from kindof.system.progress import log


@dataclass(frozen=True)
class InMemoryDataset:
    """An already loaded split, accepted wherever a data set path is."""

    dataset: Dataset

    def __fspath__(self) -> str:
        return os.fspath(self.dataset.path)

    __str__ = __fspath__


class DataSource:
    """The splits of the data set at `path`: a directory, or its JSON or YAML file.

    Raises:
        KindofError: If `path` is in no supported format, or a requested split is missing or ambiguous.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self._readers: SplitReaders
        self._dataset = path.dataset if isinstance(path, InMemoryDataset) else None
        if self._dataset:
            self.format = self._dataset.format
            self._errors: list[str] = []
            self._readers = {self._dataset.split: lambda: RawSplit([])}
        else:
            self.format, self._readers, self._errors = _detect_format(self.path)
        self.splits = list(self._readers)

    def read_split(self, split: str, require_images: bool = True) -> Dataset:
        """Read and validate one split.

        Args:
            split: A split name, or a role: `val` also matches `valid` and `val2017`.
            require_images: Skip the samples whose image file is missing.
        """
        name = split if split in self.splits else self._find_by_role(parse_exact_role(split) or split)
        if name is None:
            raise self._make_split_error(f"no split '{split}'")
        if self._dataset:
            return self._dataset
        raw = self._readers[name]()
        raw = replace(raw, errors=list(dict.fromkeys(self._errors + raw.errors)))
        if not require_images:
            _check_missing_namesakes(raw, self.path)
        return validate_split(raw, self.path, self.format, name, require_images)

    def get_training_split(self) -> str:
        """Return the name of the train split, else of trainval, else of the only split with no role."""
        candidates = [name for name in self.splits if not parse_split_role(name)]
        name = self._find_by_role("train") or self._find_by_role("trainval") or _get_only_name(candidates)
        if not name:
            raise self._make_split_error("no train split")
        if DEFAULT_SPLIT in self.splits and name != DEFAULT_SPLIT:
            log.warning("%s: '%s' is the train split; files outside any split are not used.", self.path, name)
        return name

    def get_validation_split(self) -> str | None:
        """Return the name of the first validation split, if there is one."""
        names = [name for name in self.splits if parse_split_role(name) == "val"]
        return "val" if "val" in names else next(iter(names), None)

    def get_test_split(self) -> str:
        """Return the name of the test split, else of the validation split, else of the only split."""
        if name := self._find_by_role("test") or self._find_by_role("val") or _get_only_name(self.splits):
            return name
        raise self._make_split_error("no test or validation split")

    def _find_by_role(self, role: str) -> str | None:
        names = [name for name in self.splits if parse_split_role(name) == role]
        if len(names) > 1 and role not in names:
            raise self._make_split_error(f"several {role} splits")
        return role if role in names else _get_only_name(names)

    def _make_split_error(self, cause: str) -> KindofError:
        return KindofError(f"{self.path} has {cause}; choose with --split from: {', '.join(self.splits)}")


def _get_only_name(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _check_missing_namesakes(raw: RawSplit, path: Path) -> None:
    """Raise `KindofError` if a directory lacks some of its images, and another has a file of such a name."""
    is_present = {sample.path: os.path.exists(sample.path) for sample in raw.samples}  # noqa: PTH110
    directories = {image.parent for image, exists in is_present.items() if exists}
    index = DirectoryIndex(path if path.is_dir() else path.parent)
    for image, exists in is_present.items():
        if not exists and image.parent in directories and index.has_image_stem(image.stem):
            raise KindofError(f"{image} is missing, but another directory has its name; was it moved?")


def _detect_format(user_path: Path) -> tuple[str, SplitReaders, list[str]]:
    """Return the format of `user_path`, its splits, and an error message per unreadable directory."""
    path = Path(os.path.abspath(user_path))  # noqa: PTH100 (resolve() would follow links out of the data set)
    if not path.exists():
        raise KindofError(f"{user_path}: no such file or directory")
    formats = load_formats()
    index = DirectoryIndex(path)
    errors = index.errors if path.is_dir() else []
    for unreadable_path in index.unreadable_paths if errors else []:
        if "imagesets" in map(str.lower, unreadable_path.relative_to(path).parts):  # the splits would merge
            raise KindofError(describe_unreadable_directory(unreadable_path))
    matches = {}
    for name, format in formats.items():
        if readers := format.find_directory_splits(index) if path.is_dir() else format.find_file_splits(path):
            matches[name] = readers
    if errors and not matches:
        raise KindofError(errors[0])
    if not matches:
        supported = "; ".join(format.description for format in formats.values())
        raise KindofError(f"{user_path}: not a data set; give a directory with one of: {supported}")
    # Prefer a format with training data: a YOLO directory often has a COCO file for validation only.
    name = max(matches, key=lambda key: any(parse_split_role(s) not in ("val", "test") for s in matches[key]))
    readers = split_by_image_sets(matches[name], index) if path.is_dir() else matches[name]
    is_test_directory = path.is_dir() and parse_exact_role(path.name) == "test"
    if is_test_directory and len(readers) == 1 and not parse_split_role(*readers):
        readers = {path.name: readers.popitem()[1]}
    return name, readers, errors
