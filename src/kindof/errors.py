"""The exception type for user errors. Any other exception is a bug in kindof."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class KindofError(Exception):
    """Invalid user input. The message is one line that states the cause and the fix."""

    def __str__(self) -> str:
        return " ".join(line.strip() for line in super().__str__().splitlines())


@contextmanager
def translate_read_errors(source: object, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise `OSError`, `ValueError` and `error_types` as a `KindofError` prefixed with `source`."""
    parse_errors: tuple[type[Exception], ...] = (ValueError, *error_types)
    try:
        yield
    except UnicodeDecodeError as error:
        raise KindofError(f"{source}: not UTF-8 text; save it as UTF-8") from error
    except RecursionError as error:
        raise KindofError(f"{source}: nested too deeply") from error
    except OSError as error:
        raise KindofError(f"{source}: {error.strerror or error}") from error
    except parse_errors as error:
        raise KindofError(f"{source}: {_format_parse_error(error)}") from error


def _format_parse_error(error: Exception) -> str:
    pydantic = sys.modules.get("pydantic")  # not imported here, since an exported model runs without it
    if not (pydantic and isinstance(error, pydantic.ValidationError)):
        return str(error)
    first_error = error.errors()[0]
    field = ".".join(map(str, first_error["loc"]))
    return ": ".join(filter(None, [field, first_error["msg"].removeprefix("Value error, ")]))


def format_truncated_list(items: Sequence[object], max_items: int = 5) -> str:
    """Join the first `max_items` of `items` with commas, and append the number omitted."""
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix
