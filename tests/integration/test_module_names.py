"""Module names that are written as strings, which no linter checks."""

from importlib.util import find_spec

import pytest
from support.forked import PRELOADED_MODULES

import kindof


@pytest.mark.parametrize("name", kindof.__all__)
def test_lazy_export_resolves_to_its_function_or_class(name):
    assert getattr(kindof, name).__name__ == name


@pytest.mark.parametrize("module_name", PRELOADED_MODULES)
def test_preloaded_module_exists(module_name):
    assert find_spec(module_name) is not None
