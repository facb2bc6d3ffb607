"""`kindof cache` and `kindof cache clear`."""

from cyclopts import App
from rich.filesize import decimal

from kindof.cli.reporting import print_table
from kindof.system.progress import log

app = App(name="cache", help="List or clear the cache. Every entry can be recomputed.")


@app.default
@app.command(name="list")
def run_list() -> None:
    """Print the size of each cache kind, and the cache directory."""
    from kindof.system.cache import CACHE_KINDS, get_cache_directory, list_cache

    usages = list_cache().items()
    rows = [(kind, str(u.file_count), decimal(u.size_bytes), CACHE_KINDS[kind]) for kind, u in usages]
    print_table(["kind", "files", "size", "contents"], rows, text_columns=(0, 3))
    print(f"The cache is in {get_cache_directory().absolute()}")


@app.command(name="clear")
def run_clear(*kinds: str) -> None:
    """Remove cache entries. Downloaded backbones, and files that kindof did not write, are kept.

    Args:
        kinds: Clear only these kinds: compiled, features, mined, proposals or text.
    """
    from kindof.system.cache import clear_cache

    removed = clear_cache(kinds).values()
    size = decimal(sum(usage.size_bytes for usage in removed))
    log.info("Removed %d files, %s.", sum(usage.file_count for usage in removed), size)
