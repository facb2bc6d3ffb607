"""The `--text` and `--example` options, which several commands have."""

import re
from pathlib import Path

from kindof.errors import KindofError

_Examples = dict[str, list[tuple[Path, tuple[float, ...] | None]]]

_BOX_SUFFIX = re.compile(r"(.+)@([-+\d.,\s]+)", re.DOTALL)


def join_text_options(values: list[str] | None) -> str | None:
    """Return the `values` of every `--text` as one list, or None. Raises `KindofError` if one is blank."""
    if not all(value.strip(", ") for value in values or ()):
        raise KindofError("--text is empty; give names, as in penguin,jellyfish")
    return ",".join(values) if values else None


def parse_example_options(values: list[str] | None) -> _Examples:
    """Return `Detector.predict`'s `examples` for the `values` of every `--example`.

    Raises:
        KindofError: A value is not NAME=IMAGE or NAME=IMAGE@x0,y0,x1,y1.
    """
    examples: _Examples = {}
    for value in values or ():
        name, _, image = value.partition("=")
        usage = f"--example must be NAME=IMAGE or NAME=IMAGE@x0,y0,x1,y1, not {value!r:.100}"
        if not name.strip() or not image:
            raise KindofError(usage)
        box = None
        if (match := _BOX_SUFFIX.fullmatch(image)) and not Path(image).expanduser().is_file():
            image = match[1]
            try:
                box = tuple(map(float, match[2].split(",")))
            except ValueError:
                raise KindofError(usage) from None
        examples.setdefault(name, []).append((Path(image).expanduser(), box))
    return examples
