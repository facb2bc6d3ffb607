"""Locations in the repository."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
STRICT_MODEL = TESTS_DIRECTORY / "stored" / "format-1-voc"
"""The `voc` model that version 0.1.0 shipped."""
