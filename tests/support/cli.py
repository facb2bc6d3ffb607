"""Introspection of the command line."""

from kindof.cli.application import app


def list_commands(parent=app, words=("kindof",)):
    """Map each runnable command, as in `kindof taxonomy build`, to its cyclopts `App`."""
    commands = {" ".join(words): parent} if parent.default_command else {}
    for name in parent:
        if not name.startswith("-"):
            commands |= list_commands(parent[name], (*words, name))
    return commands


def list_arguments(command):
    """Map each positional argument (`DATA`) and flag (`--out`) of `command` to its cyclopts `Argument`."""
    return {
        argument.name: argument for argument in command.assemble_argument_collection(parse_docstring=True)
    }
