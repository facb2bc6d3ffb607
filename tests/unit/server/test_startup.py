"""The options of `serve`."""

import inspect

import pytest
from support.paths import TESTS_DIRECTORY

import kindof
from kindof.cli import run_command
from kindof.cli.serving import run_serve


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "host '0.0.0.0' accepts remote clients and requires a token"),
        (["--allow-host", "cameras.example"], "requires a token"),
        (["--token", "short"], "--token must be 16 or more ASCII characters"),
        (["--max-queue", "0"], "--max-queue must be greater than 0"),
        (["--review", str(TESTS_DIRECTORY)], "groups.json"),
        (["--out", "models"], "add --review DIR"),
        (["--port", "70000"], "cannot listen on 127.0.0.1, port 70000"),
    ],
)
def test_invalid_option_is_rejected_before_model_is_loaded(options, message, capsys, monkeypatch):
    monkeypatch.delenv("KINDOF_TOKEN", raising=False)
    assert run_command(["serve", "--model", "missing", *options]) == 1
    assert message in capsys.readouterr().err


def test_command_defaults_equal_function_defaults():
    command_parameters = inspect.signature(run_serve).parameters
    function_parameters = inspect.signature(kindof.serve).parameters
    for name in (command_parameters.keys() & function_parameters.keys()) - {"allow_host"}:
        assert command_parameters[name].default == function_parameters[name].default
