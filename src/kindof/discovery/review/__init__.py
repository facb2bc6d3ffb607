"""Review of `discover`'s groups: naming, merging, dismissing, and excluding or redrawing crops."""

from kindof.discovery.review.decision_file import ReviewConflict, ReviewItemNotFound
from kindof.discovery.review.state import Review

__all__ = ["Review", "ReviewConflict", "ReviewItemNotFound"]
