"""The annotation formats. To add one, write a module that defines `FORMAT` and list it in `FORMAT_NAMES`."""

from importlib import import_module

from kindof.data.layout import DataFormat

FORMAT_NAMES = ("label_studio", "coco", "yolo", "voc")  # in priority order, for a path that matches several


def load_formats() -> dict[str, DataFormat]:
    """Return the `FORMAT` of each module in `FORMAT_NAMES`, by module name."""
    return {name: import_module(f"{__name__}.{name}").FORMAT for name in FORMAT_NAMES}
