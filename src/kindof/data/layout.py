"""The layout of a data set directory: its files, its images, and the split that a path belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from kindof.data.dataset import RawSplit
from kindof.errors import KindofError
from kindof.portable.image_io import IMAGE_SUFFIXES
from kindof.system.filesystem import list_files

SplitReaders = dict[str, Callable[[], RawSplit]]  # by split name; a split is parsed when its reader is called
DirectorySuffix = tuple[str, ...]  # the normalized names of the last directories of a path

DEFAULT_SPLIT = "all"  # for files whose path names no split
_MAX_RANKED_IMAGES = 8  # with more namesakes, only those near the annotation file are ranked
_SPLIT_ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}


class DataFormat(NamedTuple):
    """An annotation format. Both functions return no splits for a path that is not in this format."""

    description: str  # for the error message that lists the supported formats
    find_directory_splits: Callable[["DirectoryIndex"], SplitReaders]
    find_file_splits: Callable[[Path], SplitReaders] = lambda _: {}


def parse_split_role(name: str) -> str | None:
    """Return `train`, `val`, `test` or `trainval` if `name` has such a word, as `instances_val2017` does."""
    roles = [_SPLIT_ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_ROLES]
    if roles[-2:] == ["train", "val"]:
        return "trainval"
    return roles[-1] if roles else None


def parse_exact_role(name: str) -> str | None:
    """Return the role if `name` is only a split name, as `Test_set` is and `train_wagons` is not."""
    return _SPLIT_ROLES.get(re.sub(r"[\W_]*(set|data|images)?$", "", name.lower(), count=1))


def parse_directory_roles(path: PurePath) -> frozenset[str]:
    """Return the split roles that the last two directories of `path` name."""
    return frozenset(filter(None, (parse_exact_role(p.rstrip("0123456789")) for p in path.parent.parts[-2:])))


def are_in_different_splits(first: PurePath, second: PurePath) -> bool:
    """Return whether the last two directories of `first` and `second` name different splits."""
    first_roles = parse_directory_roles(first)
    second_roles = parse_directory_roles(second)
    is_disjoint = first_roles.isdisjoint(second_roles) and "trainval" not in first_roles | second_roles
    return bool(first_roles and second_roles and is_disjoint)


def infer_split_name(file: Path, root: Path) -> str:
    """Return the innermost directory name between `root` and `file` that has a split role."""
    return next(filter(parse_split_role, reversed(file.parent.relative_to(root).parts)), DEFAULT_SPLIT)


def parse_path(text: str) -> PurePosixPath:
    """Parse `text` as a path with POSIX or Windows separators."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def normalize_file_name(name: str) -> str:
    """Return `name` in lower case and Unicode NFC, since Windows and macOS ignore these differences."""
    return unicodedata.normalize("NFC", name).lower()


def list_directory_suffixes(path: PurePath) -> list[DirectorySuffix]:
    """Return the suffixes of the directory of `path`, shortest first, starting with `()`."""
    parts = tuple(map(normalize_file_name, path.parts[:-1]))
    return [parts[start:] for start in range(len(parts), -1, -1)]


def collect_directory_suffixes(paths: Iterable[PurePath]) -> set[DirectorySuffix]:
    """Return the union of `list_directory_suffixes` over `paths`."""
    representatives = {path.parts[:-1]: path for path in paths}.values()
    return {suffix for path in representatives for suffix in list_directory_suffixes(path)}


class DirectoryIndex:
    """A cached recursive listing of the files under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._unreadable_directories: list[Path] = []

    @cached_property
    def files(self) -> list[Path]:
        return list_files(self.root, self._unreadable_directories)

    @cached_property
    def unreadable_paths(self) -> list[Path]:
        """The directories that cannot be listed, and the dangling symlinks that may have been directories."""
        links = [file for file in self.files if is_dangling_directory(file)]
        return self._unreadable_directories + links

    @property
    def errors(self) -> list[str]:
        """One error message for each of `unreadable_paths`."""
        return [describe_unreadable_directory(path) for path in self.unreadable_paths]

    @cached_property
    def coco_siblings(self) -> list["DirectoryIndex"]:
        """The sibling directories named `coco*`, which hold the images of LVIS."""
        siblings = sorted(self.root.parent.glob("[Cc][Oo][Cc][Oo]*"))
        return [DirectoryIndex(path) for path in siblings if path.is_dir() and path != self.root]

    @cached_property
    def _images_by_suffix(self) -> dict[tuple[str, DirectorySuffix], set[Path]]:
        """The images by normalized stem and directory suffix."""
        images = defaultdict(set)
        for file in self.find_files(*IMAGE_SUFFIXES):
            for suffix in list_directory_suffixes(file)[: len(file.parts) - len(self.root.parts) + 1]:
                images[normalize_file_name(file.stem), suffix].add(file)
        return images

    @cached_property
    def _image_directory_suffixes(self) -> set[DirectorySuffix]:
        return {suffix for _, suffix in self._images_by_suffix}

    @cached_property
    def _images_by_ancestor(self) -> dict[tuple[str, ...], dict[str, set[Path]]]:
        """The images under each directory, by normalized stem."""
        images: dict[tuple[str, ...], dict[str, set[Path]]] = defaultdict(lambda: defaultdict(set))
        for file in self.find_files(*IMAGE_SUFFIXES):
            for ancestor in self._list_ancestors(file):
                images[ancestor][normalize_file_name(file.stem)].add(file)
        return images

    @cached_property
    def _annotation_keys(self) -> set[tuple[tuple[str, ...], str]]:
        """Each directory, with the name and with the suffix of each annotation file under it."""
        files = self.find_files(".json", ".xml")
        return {(a, key) for f in files for a in self._list_ancestors(f) for key in (f.name, f.suffix)}

    def _list_ancestors(self, file: Path) -> list[tuple[str, ...]]:
        """Return the parts of each directory from that of `file` up to `root`."""
        return [file.parts[:end] for end in range(len(file.parts) - 1, len(self.root.parts) - 1, -1)]

    def has_image_stem(self, stem: str) -> bool:
        """Return whether any image is named `stem` and a suffix."""
        return (normalize_file_name(stem), ()) in self._images_by_suffix

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files that have one of the lower-case `suffixes`."""
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def find_image(
        self, name: PurePosixPath, annotation_file: Path, listed_directories: Container[DirectorySuffix] = ()
    ) -> Path | None:
        """Return the image that `annotation_file` refers to as `name`, and never a namesake of it.

        Args:
            name: The image's path as annotated. Its suffix may be wrong, and its directories renamed.
            annotation_file: A file under `root`.
            listed_directories: The `collect_directory_suffixes` of the names of all annotated images.

        Raises:
            KindofError: If two images match equally well.
        """
        stem = normalize_file_name(name.stem)
        suffixes = list_directory_suffixes(name)
        suffix = next((s for s in reversed(suffixes) if s in self._image_directory_suffixes), ())
        candidates = self._images_by_suffix.get((stem, suffix), set())
        if len(candidates) > _MAX_RANKED_IMAGES:
            scopes = map(self._images_by_ancestor.get, self._list_ancestors(annotation_file))
            candidates = candidates & next(filter(None, scopes), {}).get(stem, set())
        images = [image for image in candidates if not self._has_nearer_annotations(image, annotation_file)]
        if suffix != suffixes[-1]:  # a directory of `name` is absent: renamed, unless the other is listed too
            depth = len(suffix) + 1
            images = [
                i for i in images if list_directory_suffixes(i)[: depth + 1][-1] not in listed_directories
            ]
        location = annotation_file.relative_to(self.root)
        if location.suffix == ".json" and (role := parse_split_role(location.stem)):
            location = Path(role, location.name)
        # A validation split may use images of a train directory, but a training split uses only its own.
        if "train" in map(parse_split_role, location.parent.parts[-2:]):
            images = [i for i in images if not are_in_different_splits(i.relative_to(self.root), location)]
        if len(images) < 2:
            return images[0] if images else None
        tokens = _tokenize_path([*annotation_file.parent.parts, annotation_file.stem])
        ranks = {image: _rank_image(image, name, tokens) for image in images}
        best, second = sorted(sorted(images), key=ranks.__getitem__, reverse=True)[:2]
        if ranks[best] == ranks[second]:
            raise KindofError(
                f"{annotation_file}: '{name}' could be {best} or {second}; remove one, or give its directory"
            )
        return best

    def _has_nearer_annotations(self, image: Path, annotation_file: Path) -> bool:
        """Return whether `image` is in a sibling directory of `annotation_file` that has its own labels."""
        pairs = enumerate(zip(image.parts, annotation_file.parts, strict=False), 1)
        depth = next((depth for depth, (a, b) in pairs if a != b), len(image.parts))
        if depth >= min(len(image.parts), len(annotation_file.parts)):
            return False
        is_per_image = annotation_file.suffix.lower() == ".xml"
        # An image under `train` with no XML file there may have one under `val`, as in NEU-DET.
        roles = [parse_exact_role(path.parts[depth - 1]) for path in (image, annotation_file)]
        is_across_splits = is_per_image and roles == ["train", "val"]
        if annotation_file.parts[:depth] in self._images_by_ancestor and not is_across_splits:
            return (image.parts[:depth], annotation_file.suffix) in self._annotation_keys
        return is_per_image and (image.parts[:depth], annotation_file.name) in self._annotation_keys


def is_dangling_directory(path: Path) -> bool:
    """Return whether `path` is a symlink to nothing, without a suffix that marks it as a file."""
    has_file_suffix = re.fullmatch(r"\.[A-Za-z]\w{1,3}", path.suffix)
    return not has_file_suffix and os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114


def describe_unreadable_directory(path: Path) -> str:
    """Return the error message for the directory `path`, which cannot be listed."""
    if is_dangling_directory(path):
        return f"{path}: a symlink to {path.readlink()}, which does not exist"
    return f"{path}: the directory cannot be read; check its permissions"


def _rank_image(image: Path, name: PurePosixPath, annotation_tokens: set[str]) -> tuple[int, ...]:
    """Return a sort key that is highest for the `image` that best matches `name`."""
    parents = (map(normalize_file_name, reversed(path.parent.parts)) for path in (image, name))
    mismatches = (depth for depth, (a, b) in enumerate(zip(*parents, strict=False)) if a != b)
    return (
        next(mismatches, len(name.parent.parts)),  # the number of common trailing directories
        len(annotation_tokens & _tokenize_path(image.parent.parts)),
        "JPEGImages" in image.parts,  # VOC's masks and labelme's visualizations have their images' names
        not re.search("^Segmentation|Visualization$", image.parent.name),
        image.name == name.name,
        normalize_file_name(image.name) == normalize_file_name(name.name),
        -len(image.parts),
    )


def _tokenize_path(parts: Iterable[str]) -> set[str]:
    return {token for part in parts for token in (part, *part.split("_"), parse_split_role(part)) if token}
