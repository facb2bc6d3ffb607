"""Output that the verbs share: tables, counts and the exit status."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from kindof.system.progress import log


def report_errors(errors: Sequence[str], description: str = "Images skipped") -> int:
    """Log the number of `errors`, and return the exit status: 1 if there are any, else 0."""
    if errors:
        log.warning("%s, as listed above: %d.", description, len(errors))
    return 1 if errors else 0


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def create_console() -> Console:
    """Return a console for standard output that prints class names verbatim."""
    return Console(markup=False, highlight=False, emoji=False)


def print_table(
    headers: list[str], rows: Iterable[Sequence[str]], text_columns: Sequence[int] = (0,)
) -> None:
    """Print a table with `text_columns` aligned left and all other columns aligned right."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index in text_columns else "right")
    for row in rows:
        table.add_row(*row)
    create_console().print(table)
