"""The error for a feature that needs the `train` extra, which the plain install lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from kindof.errors import KindofError

TRAIN_MODULES = frozenset(
    ["accelerate", "entmax", "sklearn", "tensorboard", "timm", "torch", "torchvision", "transformers"]
)


def is_train_extra_installed() -> bool:
    """Return whether every package of the extra is installed, without importing any."""
    return all(map(find_spec, TRAIN_MODULES))


@contextmanager
def require_train_extra(feature: str) -> Iterator[None]:
    """Raise `KindofError`, which names `feature`, if the block imports a missing package of the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in TRAIN_MODULES:
            raise
        raise KindofError(
            f"{feature} needs {package}, which is in the `train` extra; run: pip install 'kindof[train]'"
        ) from error
