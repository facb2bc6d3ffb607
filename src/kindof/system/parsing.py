"""Size-limited readers for user-supplied files: bytes, lines of text, and YAML."""

import re
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from kindof.errors import translate_read_errors

MAX_DOCUMENT_BYTES = 10**7  # a YAML or XML file; also the maximum characters in a line of text
MAX_LIST_BYTES = 10**9  # a list of images or names, or one image's labels
MAX_JSON_BYTES = 16 * 10**9  # a COCO file or a predictions file
MAX_NESTING_DEPTH = 32

# Group 1 is an indenting tab, which has no defined width and so stays a syntax error.
_TAB_PATTERN = re.compile(r"(?m)(^ *\t(?=[ \t]*[^\s#\0]))|\t")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`. Raises `KindofError` if it is unreadable or exceeds `max_bytes`."""
    with translate_read_errors(path):
        _check_file_size(path, max_bytes)
        return path.read_bytes()


def read_lines(path: Path, max_bytes: int = MAX_LIST_BYTES) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and stripped text of each non-blank line. Raises as `read_bytes` does."""
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
        _check_file_size(path, max_bytes)
        for line_number, line in enumerate(iter(partial(file.readline, MAX_DOCUMENT_BYTES + 1), ""), 1):
            if len(line) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"line {line_number} is longer than {MAX_DOCUMENT_BYTES:,} characters")
            if line.strip():
                yield line_number, line.strip()


def read_yaml(path: Path) -> Any:
    """Parse `path` with every scalar as a string, even `no` and `007`. Raises `KindofError` if invalid."""
    content = read_bytes(path, MAX_DOCUMENT_BYTES)
    with translate_read_errors(path, yaml.YAMLError):
        try:
            return yaml.load(content, _StrictLoader)
        except yaml.MarkedYAMLError as error:
            raise ValueError(_format_syntax_error(error)) from error
        except yaml.reader.ReaderError as error:
            raise ValueError("not UTF-8 text; save it as UTF-8") from error


def _check_file_size(path: Path, max_bytes: int) -> None:
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"the file has {size:,} bytes, and the limit is {max_bytes:,}")


class _StrictLoader(yaml.BaseLoader):
    """Rejects duplicate keys, and documents that are too large or too deep after alias expansion."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        # Text pasted from a web page or a spreadsheet has no-break spaces and tabs as separators.
        self.buffer = _TAB_PATTERN.sub(lambda match: match[1] or " ", self.buffer.replace("\xa0", " "))
        self._depth = 0
        self._expanded_size = 0
        self._node_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        size_before = self._expanded_size
        if self._depth == MAX_NESTING_DEPTH:
            raise _make_error(event, f"nested too deeply; the limit is {MAX_NESTING_DEPTH} levels")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._expanded_size += self._node_sizes.get(node, 1 + len(getattr(event, "value", "")))
        self._node_sizes.setdefault(node, self._expanded_size - size_before)
        if self._expanded_size > MAX_DOCUMENT_BYTES:
            raise _make_error(event, f"its aliases expand to more than {MAX_DOCUMENT_BYTES:,} characters")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise _make_error(key, f"'{key.value}' is defined twice")
            keys.add(key.value)
        return mapping


def _make_error(element: Any, message: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=element.start_mark)


def _format_syntax_error(error: yaml.MarkedYAMLError) -> str:
    message = ", ".join(filter(None, [error.context, error.problem]))
    if "found character '\\t'" in message:
        message = "it is indented with a tab; indent with spaces"
    elif "double-quoted" in message and "escape" in message:
        message = "a backslash is special in double quotes; use single quotes, or / in a path"
    return f"line {error.problem_mark.line + 1}: {message}" if error.problem_mark else message
