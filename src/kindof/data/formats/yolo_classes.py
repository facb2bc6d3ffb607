"""The class ids of a YOLO data set, from its class name lists and Label Studio's `notes.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from kindof.data.layout import DirectoryIndex
from kindof.errors import KindofError, translate_read_errors
from kindof.system.parsing import MAX_DOCUMENT_BYTES, read_bytes, read_lines

_CLASS_LIST_NAMES = ("classes.txt", "obj.names", "_darknet.labels")


class ClassList(NamedTuple):
    """The class names of `file` by id. There are two numberings if tools differ on its blank lines."""

    file: Path
    numberings: list[dict[int, str]]

    def select_numbering(self, used_ids: set[float]) -> dict[int, str]:
        """Return the numbering that has all `used_ids`, else the first. Raises `KindofError` if ambiguous."""
        valid = [names for names in self.numberings if used_ids <= names.keys()] or self.numberings[:1]
        if any(valid[0].get(int(id_)) != valid[-1].get(int(id_)) for id_ in used_ids):
            raise KindofError(
                f"{self.file}: a blank line makes the class ids ambiguous; delete it, or give it a name"
            )
        return valid[0]


class _Category(BaseModel):
    id: int
    name: str


class _Notes(BaseModel):
    categories: list[_Category] = []


def find_class_list(index: DirectoryIndex) -> ClassList | None:
    """Return the longest class name list of `index`. Raises `KindofError` if two lists disagree."""
    files = [file for file in index.files if file.name.lower() in _CLASS_LIST_NAMES]
    files = files or index.find_files(".names")
    if not files:
        return None
    class_lists = {file: _read_class_list(file) for file in files}
    longest = max(class_lists.values(), key=lambda item: len(item.numberings[0]))  # LabelImg appends classes
    for file, class_list in class_lists.items():
        if not class_list.numberings[0].items() <= longest.numberings[0].items():
            raise KindofError(
                f"{file} and {longest.file} number the classes differently; give each separately"
            )
    return longest


def check_notes_agree(file: Path, class_names: dict[int, str]) -> None:
    """Raise `KindofError` if the `notes.json` next to `file` gives one of `class_names` another id."""
    ids = {category.name: category.id for category in _read_categories(file)}
    for id_, name in class_names.items():
        if ids.get(name, id_) != id_:
            raise KindofError(
                f"{file}: '{name}' has the id {id_}, but {ids[name]} in Label Studio's notes.json;"
                " correct the ids, or delete notes.json if the labels were renumbered"
            )


def _read_class_list(file: Path) -> ClassList:
    names_by_line = {line_number - 1: name for line_number, name in read_lines(file)}
    names = list(names_by_line.values())
    categories = _read_categories(file)
    if names != [category.name.strip() for category in categories]:
        check_notes_agree(file, dict(enumerate(names)))
        return ClassList(file, [dict(enumerate(names)), names_by_line])
    # Label Studio's labels use the ids of notes.json, which its classes.txt does not follow.
    names_by_id = {category.id: category.name for category in sorted(categories, key=lambda item: item.id)}
    if len(names_by_id) < len(categories):
        raise KindofError(
            f"{file.with_name('notes.json')}: two classes have one id; in Label Studio, give every label"
            " its own `category`, and export again"
        )
    return ClassList(file, [names_by_id])


def _read_categories(sibling: Path) -> Sequence[_Category]:
    file = sibling.with_name("notes.json")
    if not file.is_file():
        return []
    content = read_bytes(file, MAX_DOCUMENT_BYTES)
    with translate_read_errors(file):
        text = content.decode("utf-8-sig")
        return _Notes.model_validate_json(text).categories if '"categories"' in text else []
