"""`kindof taxonomy build` and `kindof taxonomy show`."""

import os
import re
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import App
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from kindof.errors import KindofError
from kindof.system.progress import console, log

if TYPE_CHECKING:
    from kindof.data import Dataset
    from kindof.taxonomy import Taxonomy

app = App(name="taxonomy", help="Build or show the tree that groups classes.")


@app.command(name="build")
def run_build(
    classes: str,
    /,
    *,
    out: Path,
    yes: bool = False,
    depth: int = 4,
    no_images: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
) -> None:
    """Group classes into a tree, from WordNet.

    Args:
        classes: Names, as in cat,dog,car; a .txt file with one per line; or a COCO, VOC or YOLO data set.
        out: The YAML file to write.
        yes: Do not prompt: take the most probable sense of each name.
        depth: The maximum number of levels, including the classes.
        no_images: Select senses from the names alone, without a data set's images.
        overwrite: Replace --out.
        threads: The maximum number of CPU threads. The default is all cores.
    """
    import kindof

    is_interactive = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    ask = _SensePrompt() if is_interactive and not yes else None
    source = _read_classes(classes)
    names, dataset = (source, None) if isinstance(source, str | list) else (source.classes, source)
    senses = dataset.senses if dataset else None
    embed = partial(kindof.embed_classes, dataset, threads=threads) if dataset and not no_images else None
    _print_taxonomy(
        kindof.build_taxonomy(
            names, out, depth=depth, senses=senses, ask=ask, embed=embed, overwrite=overwrite
        )
    )
    log.info("The taxonomy is in %s", out.absolute())


@app.command(name="show")
def run_show(source: str, /) -> None:
    """Print a taxonomy as a tree.

    Args:
        source: A taxonomy file, or a model: coco, voc, a directory or a Hugging Face id.
    """
    from kindof.config.model_spec import SPEC_FILE, WEIGHTS_FILE, ModelSpec
    from kindof.model.files import find_model
    from kindof.taxonomy import Taxonomy

    path = Path(source)
    is_model_file = path.name in (SPEC_FILE, WEIGHTS_FILE)
    if path.suffix.lower() in (".yaml", ".yml") or (path.is_file() and not is_model_file):
        _print_taxonomy(Taxonomy.load(path))
    else:
        spec = ModelSpec.load(find_model(source))
        _print_taxonomy(spec.taxonomy, spec.classes)


def _read_classes(classes: str) -> "str | list[str] | Dataset":
    """Read the list file or the data set at `classes`; return it unchanged if it is no path."""
    is_path = not re.search("[,;\n]", classes) and re.search(r"[/\\]|\.(json|ya?ml|txt|names)$", classes)
    if not (is_path or os.path.exists(classes)):  # noqa: PTH110 (Path.exists raises on a long list of names)
        return classes
    from kindof.inference.class_embeddings import read_training_labels
    from kindof.system.parsing import read_lines

    if classes.lower().endswith((".txt", ".names")):
        return [name for _, name in read_lines(Path(classes).expanduser())]
    return read_training_labels(classes)


class _SensePrompt:
    """Prompts for the WordNet sense of each ambiguous name, until the user accepts all defaults."""

    _use_defaults = False

    def __call__(self, name: str, senses: list[str]) -> str | None:
        from kindof.taxonomy import load_wordnet

        if self._use_defaults:
            log.info("  %s: %s, %s", name, senses[0], load_wordnet().get_definition(senses[0]))
            return senses[0]
        console.print(f"\nWhich '{name}'?", style="bold")
        answers: dict[str, str | None] = {"": senses[0], "a": senses[0], "0": None}
        for number, sense in enumerate(senses, 1):
            answers[str(number)] = sense
            console.print(f"{number:3}  {sense}: {load_wordnet().get_definition(sense)}")
        while (answer := self._read_answer()) not in answers:
            console.print(f"Give a number from 0 to {len(senses)}.")
        self._use_defaults = answer == "a"
        return answers[answer]

    @staticmethod
    def _read_answer() -> str:
        console.print("A number (Enter: 1, 0: none of them, a: the first for all remaining names): ", end="")
        if not (line := sys.stdin.readline()):
            raise KindofError("no answer was given; add --yes to take the most probable senses")
        return line.strip().lower()


def _print_taxonomy(taxonomy: "Taxonomy", known: Collection[str] | None = None) -> None:
    def build_subtree(name: str) -> Tree:
        label = Text.assemble((name, "bold" if name in taxonomy.groups else ""))
        if senses := taxonomy.senses.get(name):
            label.append(f"  {', '.join(senses)}", "dim")
        if known and name in known:
            label.append("  (known)", "green")
        tree = Tree(label)
        tree.children = [build_subtree(member) for member in taxonomy.groups.get(name, [])]
        return tree

    stdout_console = Console()
    for name in taxonomy.groups:
        if len(taxonomy.path(name)) == 1:
            stdout_console.print(build_subtree(name))
