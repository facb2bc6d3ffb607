"""Networks map images to `Queries`: class-agnostic boxes with embeddings and named scores."""

from kindof.networks.base import Network
from kindof.networks.structures import Assignment, Counts, Losses, Proposals, Queries, QueryLayout, Targets

__all__ = ["Assignment", "Counts", "Losses", "Network", "Proposals", "Queries", "QueryLayout", "Targets"]
