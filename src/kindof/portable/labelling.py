"""Assigns each box a path in a taxonomy. Labelling never changes boxes or scores.

Shapes: n boxes, N nodes of the head, K senses of the namer, and M nodes of the label tree, which are the
classes followed by the groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .box_ops import Floats
from .detection import Level
from .settings import PositiveFraction, Settings

GENERIC_LABEL = "object"  # the label of an unknown that matches no group
_ROOT = -1


@dataclass(frozen=True, kw_only=True)
class LabellingConfig(Settings):
    known_sense_weight: PositiveFraction = 0.1  # of a sense under a known class, which the head has rejected
    unassigned_sense_weight: PositiveFraction = 0.3  # of a sense in no group, which is often the scene


class Label(NamedTuple):
    path: tuple[str, ...]
    profile: tuple[Level, ...]
    is_prompted: bool = False
    guess: str | None = None


class LabelTree(NamedTuple):
    """A taxonomy, with the outputs of the head and the namer mapped to it. Nodes are indices into `names`."""

    classes: list[str]
    groups: list[str]
    paths: list[list[int]]  # for each node, the nodes from the root down to it
    head_nodes: list[int | None]  # for each node of the head, the tree node that it scores, if any
    sense_nodes: list[int | None]  # for each sense of the namer, the tree node that it scores, if any
    threshold: float  # minimum score of a group that labels an unknown

    @property
    def names(self) -> list[str]:
        return [*self.classes, *self.groups]


class Labeller:
    """Combines the scores of the head and the namer into labels from `tree`."""

    def __init__(self, tree: LabelTree, config: LabellingConfig) -> None:
        self.tree = tree
        self._names = tree.names
        self._class_count = class_count = len(tree.classes)
        self._subgroups: dict[int, list[int]] = {}
        for *ancestors, group in tree.paths[class_count:]:
            self._subgroups.setdefault(ancestors[-1] if ancestors else _ROOT, []).append(group)

        # A node of the head scores its tree node and all of that node's ancestors.
        edges = [
            (head_index, target)
            for head_index, node in enumerate(tree.head_nodes)
            if node is not None
            for target in tree.paths[node]
        ]
        self._head_indices, self._target_nodes = np.array(edges).T

        self.sense_weights = np.full(len(tree.sense_nodes), config.unassigned_sense_weight, dtype=np.float32)
        self.membership = np.zeros((len(tree.sense_nodes), len(tree.groups)), dtype=np.float32)
        for sense_index, node in enumerate(tree.sense_nodes):
            if node is not None:
                self.sense_weights[sense_index] = 1 if node >= class_count else config.known_sense_weight
                group_indices = [step - class_count for step in tree.paths[node] if step >= class_count]
                self.membership[sense_index, group_indices] = 1

    def label_known(self, node_scores: Floats, class_indices: Sequence[int]) -> list[Label]:
        """Return the labels of known boxes, from the head's `node_scores` [n, N] and their n classes."""
        rows = zip(self.project_head_scores(node_scores).tolist(), class_indices, strict=True)
        profiles = [self._build_profile(self.tree.paths[index], scores) for scores, index in rows]
        return [Label(tuple(level.name for level in profile), profile) for profile in profiles]

    def label_leaf(
        self, ancestors: Sequence[int], scores: Floats, labels: Sequence[str], index: int, score: float
    ) -> Label:
        """Return the label `labels[index]` with `score`, below the nodes `ancestors` with `scores` [M].

        `labels` start with the classes, and replace their names. No ancestor scores less than `score`.
        """
        names = [labels[node] if node < self._class_count else self._names[node] for node in ancestors]
        levels = {name: max(float(scores[node]), score) for name, node in zip(names, ancestors, strict=True)}
        levels.pop(labels[index], None)  # a prompt can have the name of its group
        levels[labels[index]] = score
        return Label(tuple(levels), tuple(Level(name, round(value, 4)) for name, value in levels.items()))

    def label_unknown(self, node_scores: Floats, sense_scores: Floats, ignore_threshold: bool) -> list[Label]:
        """Return the labels of unknown boxes, from `node_scores` [n, N] and `sense_scores` [n, K].

        With `ignore_threshold`, a label is the full top-scoring path, and not only its confident groups.
        """
        weighted = sense_scores * self.sense_weights
        weighted /= (1 - sense_scores @ (1 - self.sense_weights))[:, None]
        namer_scores = weighted @ self.membership
        unassigned_mass = 1 - weighted @ self.membership.any(axis=1)
        tree_scores = self.project_head_scores(node_scores) * unassigned_mass[:, None]
        tree_scores[:, self._class_count :] += namer_scores
        labels = []
        for scores, group_masses in zip(tree_scores.tolist(), namer_scores.tolist(), strict=True):
            profile = self._build_profile(self._find_top_path(scores, group_masses), scores)
            path = tuple(name for name, score in profile if ignore_threshold or score >= self.tree.threshold)
            labels.append(Label(path or (GENERIC_LABEL,), profile))
        return labels

    def project_head_scores(self, node_scores: Floats) -> Floats:
        """Map `node_scores` [n, N] to [n, M], taking the maximum over each tree node's descendants."""
        scores = np.zeros((len(self._names), len(node_scores)), dtype=np.float32)
        np.maximum.at(scores, self._target_nodes, node_scores.T[self._head_indices])
        return scores.T

    def _find_top_path(self, scores: Sequence[float], group_masses: Sequence[float]) -> list[int]:
        """Descend by top `scores`, until the `group_masses` outside all subgroups exceed the top score."""
        path: list[int] = []
        while subgroups := self._subgroups.get(path[-1] if path else _ROOT):
            top_subgroup = max(subgroups, key=scores.__getitem__)
            subgroup_mass = sum(group_masses[group - self._class_count] for group in subgroups)
            if path and group_masses[path[-1] - self._class_count] - subgroup_mass > scores[top_subgroup]:
                break
            path.append(top_subgroup)
        return path

    def _build_profile(self, path: Sequence[int], scores: Sequence[float]) -> tuple[Level, ...]:
        return tuple(Level(self._names[node], round(scores[node], 4)) for node in path)
