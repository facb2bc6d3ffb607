"""Parsing and lookup of class names."""

import difflib
from collections.abc import Collection, Iterable

from kindof.errors import KindofError
from kindof.portable.labelling import GENERIC_LABEL
from kindof.portable.names import LIST_SEPARATOR, clean_name, normalize_name

OBJECT = GENERIC_LABEL  # the fallback group, for classes that fit no other
MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 1000


def index_names(names: Iterable[str]) -> dict[str, str]:
    """Map the normalized key of each of `names` to its first spelling, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), clean_name(name))
    return spellings


def parse_name_list(names: str | Iterable[str]) -> dict[str, str]:
    """Apply `index_names` to a list or a delimited string. Raises `KindofError` if empty or too large."""
    spellings = index_names(LIST_SEPARATOR.split(names) if isinstance(names, str) else names)
    spellings.pop("", None)
    if not spellings:
        raise KindofError("the list of classes is empty; give names such as cat,dog")
    check_class_limits(spellings.values(), "the list")
    return spellings


def check_class_limits(classes: Collection[str], source: object) -> None:
    """Raise a `KindofError` that names `source` if `classes` exceed `MAX_CLASSES` or `MAX_NAME_LENGTH`."""
    if len(classes) > MAX_CLASSES:
        raise KindofError(f"{source} has {len(classes):,} classes, too many; the limit is {MAX_CLASSES:,}")
    longest = max(classes, key=len, default="")
    if len(longest) > MAX_NAME_LENGTH:
        raise KindofError(
            f"{source} has a name of more than {MAX_NAME_LENGTH:,} characters: {longest:.30}..."
        )


def find_names(requested: str | Iterable[str], available: Iterable[str], source: str) -> list[str]:
    """Return `requested` as spelled in `available`. Raises `KindofError`, naming `source`, for a miss."""
    spellings = index_names(available)
    names = parse_name_list(requested)
    for key, name in names.items():
        if key not in spellings:
            nearest = [spellings[match] for match in difflib.get_close_matches(key, spellings, cutoff=0)]
            raise KindofError(f"no class '{name}' in {source}; the nearest are: {', '.join(nearest)}")
    return [spellings[key] for key in names]


def make_unused_name(name: str, used_names: Iterable[str]) -> str:
    """Append "s" to `name` until it collides with none of `used_names`."""
    used_keys = index_names(used_names)
    while normalize_name(name) in used_keys:
        name += "s"
    return name
