"""Sorts findings on disk, so that memory does not grow with their number, and groups the unknown ones."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from kindof.auditing.findings import Finding, encode_record
from kindof.config.discovery import DiscoveryConfig
from kindof.discovery.clustering import cluster_embeddings, normalize_vectors

_MAX_UNKNOWNS = 3_000  # the highest-scoring objects of no labelled class, which are clustered
_GROUP_SIMILARITY = 0.6
_MIN_GROUP_SIZE = 3


class FindingQueue:
    """Findings in a temporary table of `database`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._adapter = TypeAdapter(Finding)
        database.execute("CREATE TEMP TABLE findings (score REAL, finding TEXT, appearance BLOB)")

    def add_finding(self, finding: Finding, appearance: NDArray[np.int8] | None = None) -> None:
        """Add `finding`. With an `appearance`, it is a candidate that only `group_unknowns` can confirm."""
        row = finding.score, encode_record(finding), None if appearance is None else appearance.tobytes()
        self._database.execute("INSERT INTO findings VALUES (?, ?, ?)", row)

    def group_unknowns(self, config: DiscoveryConfig) -> None:
        """Confirm the candidates that recur, and number their groups by descending total score."""
        query = (
            "SELECT finding, appearance FROM findings WHERE appearance NOTNULL ORDER BY score DESC LIMIT ?"
        )
        rows = self._database.execute(query, [_MAX_UNKNOWNS]).fetchall()
        if not rows:
            return
        findings = [self._parse_finding(text) for text, _ in rows]
        embeddings = normalize_vectors(
            np.array([np.frombuffer(data, np.int8) for _, data in rows], np.float32)
        )
        clusters = cluster_embeddings(embeddings, _GROUP_SIMILARITY, config)
        groups = [
            [findings[row] for row in cluster] for cluster in clusters if len(cluster) >= _MIN_GROUP_SIZE
        ]
        groups = [group for group in groups if len({item.image for item in group}) >= config.min_group_images]
        groups.sort(key=lambda group: -sum(item.score for item in group))
        for number, group in enumerate(groups, 1):
            for finding in group:
                self.add_finding(replace(finding, group=number))

    def iterate_ranked(self) -> Iterator[Finding]:
        """Yield the confirmed findings by descending score, with their ids."""
        query = "SELECT finding FROM findings WHERE appearance ISNULL ORDER BY score DESC, rowid"
        for number, (text,) in enumerate(self._database.execute(query), 1):
            yield replace(self._parse_finding(text), id=number)

    def _parse_finding(self, text: str) -> Finding:
        return self._adapter.validate_python(json.loads(text))
