"""docs/reference/python.md lists every public name, with its current signature and members."""

import inspect
import pkgutil
import re

import pytest
from support.paths import REPOSITORY_ROOT

import kindof

PAGE = (REPOSITORY_ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
SECTIONS = {
    name: " ".join(text.split())
    for name, text in re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL)
}
# The public types that are not in `kindof.__all__`: return types, and the interface of a custom head.
TYPES_BY_MODULE = {
    "auditing": ["AuditResult", "Finding", "write_corrected_dataset"],
    "benchmarking": ["Summary"],
    "discovery": ["DetectedInstance", "Discovery", "Group", "Review"],
    "evaluation": [
        "ClassResult",
        "DisplayedClassResult",
        "DisplayedMetrics",
        "Interval",
        "Metrics",
        "Report",
    ],
    "exporting": ["ExportResult"],
    "heads": ["Head", "HeadOutput", "Layout", "QueryTargets", "Ranking"],
    "networks": ["Counts", "Losses"],
    "prediction": ["PredictionSummary"],
    "system.cache": ["CacheUsage"],
    "training": ["TrainingResult"],
    "video": ["Event", "Frame", "TrackedDetection"],
}
IMPORT_PATHS = {
    **{name: f"kindof:{name}" for name in kindof.__all__},
    **{name: f"kindof.{module}:{name}" for module, names in TYPES_BY_MODULE.items() for name in names},
    "kindof_onnx.Detector": "kindof.portable.onnx_detector:Detector",
}
# The public members of `Recipe`. Its fields are in recipes.md, and its other members are internal.
RECIPE_MEMBERS = ["load", "changed", "read_shipped_yaml", "get_loss_weight"]


def list_parameters(function):
    return [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]


def format_signature(name, function):
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in list_parameters(function)]
    return f"{name}{inspect.Signature(parameters)}"


def list_members(public_type):
    if public_type is kindof.Recipe:
        return RECIPE_MEMBERS
    names = [*inspect.get_annotations(public_type), *vars(public_type)]
    return [name for name in names if not name.startswith("_")]


def test_sections_are_exactly_the_public_names():
    assert SECTIONS.keys() == IMPORT_PATHS.keys()


@pytest.mark.parametrize("name", IMPORT_PATHS)
def test_section_has_every_signature_parameter_and_member(name):
    value = pkgutil.resolve_name(IMPORT_PATHS[name])
    expected = []
    if inspect.isfunction(value):
        expected.append(format_signature(name, value))
        expected += [f"`{parameter.name}`" for parameter in list_parameters(value)]
    elif inspect.isclass(value):
        for member_name in list_members(value):
            member = getattr(value, member_name, None)
            expected.append(format_signature(member_name, member) if callable(member) else f"`{member_name}`")
    assert [text for text in expected if text not in SECTIONS[name]] == []


def test_return_type_of_every_function_has_a_section():
    for name in kindof.__all__:
        function = getattr(kindof, name)
        if inspect.isfunction(function):
            return_type = str(inspect.signature(function).return_annotation)
            assert set(re.findall(r"kindof[\w.]*\.([A-Z]\w+)", return_type)) <= SECTIONS.keys(), name
