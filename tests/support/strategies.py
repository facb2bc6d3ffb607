"""Hypothesis strategies for boxes and class names."""

import numpy as np
from hypothesis import strategies as st

from kindof.taxonomy import normalize_name

WIDTH = 64
HEIGHT = 48


def _build_interval_strategy(length):
    endpoints = st.lists(st.integers(0, 4 * length), min_size=2, max_size=2, unique=True)
    return endpoints.map(lambda pair: sorted(value / 4 for value in pair))


BOXES = st.builds(
    lambda x, y: (x[0], y[0], x[1], y[1]), _build_interval_strategy(WIDTH), _build_interval_strategy(HEIGHT)
)
BOX_ARRAYS = st.lists(BOXES, min_size=1, max_size=4).map(np.array)
_CHARACTERS = st.characters(categories=["L", "N", "P", "S", "Zs"])
CLASS_NAMES = st.text(_CHARACTERS, min_size=1, max_size=8).filter(normalize_name)
