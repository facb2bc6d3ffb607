"""The class tree and its YAML file."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator

from kindof.errors import KindofError, format_truncated_list, translate_read_errors
from kindof.portable.names import normalize_name
from kindof.system.filesystem import PathLike, write_atomically
from kindof.system.parsing import read_yaml
from kindof.taxonomy.names import check_class_limits, index_names
from kindof.taxonomy.wordnet import load_wordnet

MAX_DEPTH = 64


def _coerce_senses(senses: object) -> object:
    return [senses] if senses and isinstance(senses, str) else senses or []


def _validate_members(members: object) -> object:
    if members and isinstance(members, str):
        raise ValueError(f"put the members in brackets, as in [{members[:60]}]")
    return members or []


_SenseList = Annotated[list[str], BeforeValidator(_coerce_senses)]


class _TaxonomyFile(BaseModel):
    groups: dict[str, Annotated[list[str], BeforeValidator(_validate_members)]]
    senses: Annotated[dict[str, _SenseList], BeforeValidator(lambda senses: senses or {})] = {}


class Taxonomy:
    """A forest of groups whose leaves are classes. Names are looked up in any of their spellings.

    Args:
        groups: Each group's direct members, which are classes or other groups.
        senses: The WordNet senses of some groups and classes. An empty list means that a name has none.

    Raises:
        KindofError: A name is empty or duplicated, the groups are not a forest, or a limit is exceeded.
    """

    def __init__(
        self, groups: Mapping[str, Sequence[str]], senses: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self._spellings = index_names([*groups, *(name for members in groups.values() for name in members)])
        if "" in self._spellings:
            raise KindofError("the taxonomy has an empty name")
        self.groups: dict[str, list[str]] = {}
        self._parents: dict[str, str] = {}
        for raw_name, members in groups.items():
            group = self.get_spelling(raw_name)
            if group in self.groups:
                raise KindofError(f"the taxonomy defines the group '{group}' twice")
            self.groups[group] = list(dict.fromkeys(map(self.get_spelling, members)))
            for member in self.groups[group]:
                other = self._parents.setdefault(member, group)
                if other != group:
                    raise KindofError(f"'{member}' is in both '{other}' and '{group}'; keep it in one group")
        self._paths = {name: self._compute_path(name) for name in self._spellings.values()}
        check_class_limits(self.leaves, "the taxonomy")
        self.senses: dict[str, list[str]] = {}
        for name, node_senses in (senses or {}).items():
            if name not in self:
                raise KindofError(f"'{name}' has a sense but is not in the taxonomy; add it to a group")
            node = self.get_spelling(name)
            if node in self.senses:
                raise KindofError(f"the taxonomy gives the senses of '{name}' twice")
            self.senses[node] = [node_senses] if isinstance(node_senses, str) else list(node_senses)

    @classmethod
    def load(cls, path: PathLike, *, check_senses: bool = True) -> Self:
        """Read the YAML file `path`. Raises `KindofError` if it is invalid. `check_senses` loads WordNet."""
        content = read_yaml(Path(path).expanduser())
        with translate_read_errors(path, KindofError):
            if not isinstance(content, dict):
                raise ValueError("a taxonomy starts with 'groups:', which maps each group to its members")
            file = _TaxonomyFile.model_validate(content)
            taxonomy = cls(file.groups, file.senses)
            if check_senses:
                taxonomy._check_senses()
            return taxonomy

    def to_yaml(self) -> str:
        """Serialize the taxonomy in the format that `load` reads."""
        senses = {name: items[0] if len(items) == 1 else items for name, items in self.senses.items()}
        dump: Any = partial(yaml.safe_dump, sort_keys=False, allow_unicode=True, width=110)
        text = dump({"groups": self.groups}, default_flow_style=None)
        if senses:
            text += dump({"senses": senses}, default_flow_style=False)
        return text

    def save(self, path: PathLike) -> None:
        """Write the taxonomy to the YAML file `path`, atomically."""
        with write_atomically(Path(path).expanduser()) as partial_path:
            partial_path.write_text(self.to_yaml(), encoding="utf-8")

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._spellings

    @property
    def leaves(self) -> list[str]:
        """The class names."""
        return [name for name in self._paths if name not in self.groups]

    def get_spelling(self, name: str) -> str:
        """Return `name` as the taxonomy spells it. Raises `KeyError` if it is absent."""
        return self._spellings[normalize_name(name)]

    def path(self, name: str) -> tuple[str, ...]:
        """Return the nodes from the root down to `name`, inclusive."""
        return self._paths[self.get_spelling(name)]

    def list_nodes(self, classes: Sequence[str]) -> list[str]:
        """Return the nodes that a head scores: `classes`, then their ancestors, parents before children."""
        return [*classes, *dict.fromkeys(group for name in classes for group in self.path(name)[:-1])]

    def get_parent_indices(self, classes: Sequence[str]) -> list[int]:
        """Return the index of each node's parent in `list_nodes(classes)`, or -1 for a root."""
        paths = [self.path(name) for name in self.list_nodes(classes)]
        indices = {path: index for index, path in enumerate(paths)}
        return [indices.get(path[:-1], -1) for path in paths]

    def with_spellings(self, names: Iterable[str]) -> Self:
        """Return a copy in which the nodes that match `names` take those spellings."""
        spellings = self._spellings | index_names(names)
        renamed = {name: spellings[normalize_name(name)] for name in self._paths}
        groups = {renamed[group]: [renamed[name] for name in self.groups[group]] for group in self.groups}
        return type(self)(groups, {renamed[name]: senses for name, senses in self.senses.items()})

    def _check_senses(self) -> None:
        for name, senses in self.senses.items():
            wordnet = load_wordnet()
            for sense in senses:
                if sense not in wordnet:
                    hint = "write one as kite.n.03, or [] for none"
                    candidates = wordnet.find_senses(sense.partition(".")[0]) or wordnet.find_senses(name)
                    if candidates:
                        hint = f"choose from {format_truncated_list(candidates, 8)}"
                    raise KindofError(f"WordNet has no sense '{sense}', given for '{name}'; {hint}")

    def _compute_path(self, name: str) -> tuple[str, ...]:
        path = [name]
        while parent := self._parents.get(path[0]):
            if parent in path:
                cycle = " > ".join([parent, *path[: path.index(parent) + 1]])
                raise KindofError(f"the taxonomy has a cycle: {cycle}")
            if len(path) == MAX_DEPTH:
                raise KindofError(f"'{name}' is more than {MAX_DEPTH} levels deep in the taxonomy")
            path.insert(0, parent)
        return tuple(path)
