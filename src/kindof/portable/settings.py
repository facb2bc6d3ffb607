"""Validated, JSON-serializable settings without pydantic, which an exported model lacks."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

# A numeric setting is annotated with its inclusive minimum and maximum.
Fraction = Annotated[float, 0, 1]
PositiveFraction = Annotated[float, 1e-6, 1]
Weight = Annotated[float, 0, 1e6]
Count = Annotated[int, 1, 1_000_000]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base class that validates each field against its annotation."""

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise ValueError(f"{field.name} must be one of {get_args(field.type)}, not {value!r}")
            if get_origin(field.type) is Annotated:
                kind, minimum, maximum = get_args(field.type)
                if type(value) not in (int, kind) or not minimum <= value <= maximum:
                    expected = f"{kind.__name__} from {minimum} to {maximum}"
                    raise ValueError(f"{field.name} must be of type {expected}, not {value!r}")

    @classmethod
    def from_dict(cls, values: Any) -> Self:
        """Build the settings from the JSON object `values`. Raise `ValueError` if one is invalid."""
        if isinstance(values, cls):
            return values
        if not isinstance(values, Mapping):
            raise ValueError(f"expected a mapping of settings, not {values!r}")
        types = {field.name: field.type for field in fields(cls)}
        if unknown_keys := [key for key in values if key not in types]:
            raise ValueError(f"unknown setting {unknown_keys[0]!r}; choose from: {', '.join(types)}")
        return cls(**{key: _parse_field(types[key], value) for key, value in values.items()})


def _parse_field(annotation: Any, value: Any) -> Any:
    """Parse a nested section. From a union, `value["name"]` selects the class, by default the first."""
    if isinstance(annotation, UnionType) and not is_dataclass(value):
        classes = {member.name: member for member in get_args(annotation)}
        name = str(value["name"]) if isinstance(value, Mapping) and "name" in value else next(iter(classes))
        if name not in classes:
            raise ValueError(f"unknown name {name!r}; choose from: {', '.join(classes)}")
        annotation = classes[name]
    return annotation.from_dict(value) if hasattr(annotation, "from_dict") else value
