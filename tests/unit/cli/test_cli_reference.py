"""docs/reference/cli.md lists exactly the commands and arguments of the command line."""

import re
from typing import Literal, get_args, get_origin

import pytest
from support.cli import list_arguments, list_commands
from support.paths import REPOSITORY_ROOT

PAGE = (REPOSITORY_ROOT / "docs/reference/cli.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (kindof .+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
COMMANDS = list_commands()


def parse_rows(section):
    """Map each argument in the table of `section` to its type, default and description cells."""
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    rows = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
    return {name.strip("`"): cells for name, *cells in rows}


def format_default(argument):
    default = argument.field_info.default
    if argument.required:
        return "required"
    return (
        "" if default is None or default is False or default is argument.field_info.empty else f"`{default}`"
    )


def list_choices(argument):
    hints = argument.hint, *get_args(argument.hint)
    return [choice for hint in hints if get_origin(hint) is Literal for choice in get_args(hint)]


def test_every_command_has_a_section():
    assert SECTIONS.keys() == COMMANDS.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_argument_is_documented_with_its_default_and_choices(command):
    rows = parse_rows(SECTIONS[command])
    arguments = list_arguments(COMMANDS[command])
    assert rows.keys() == arguments.keys()
    for name, argument in arguments.items():
        type_cell, default_cell, description = rows[name]
        assert re.findall("`(.+?)`", type_cell) == list_choices(argument), name
        assert default_cell == format_default(argument), name
        assert description, name
        assert argument.parameter.help, f"{name} has no --help text"


def test_every_environment_variable_is_documented():
    sources = (path.read_text(encoding="utf-8") for path in (REPOSITORY_ROOT / "src").rglob("*.py"))
    variables = {name for source in sources for name in re.findall(r'"(KINDOF_[A-Z_]+)"', source)}
    assert variables == set(re.findall(r"^\| `(KINDOF_[A-Z_]+)`", PAGE, re.MULTILINE))
