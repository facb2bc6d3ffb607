"""Ranking strategies. To add one, subclass `RankingStrategy` in a new module and add it to `Strategy`."""

from .base import UNKNOWN_INDEX, DecisionRules, RankedBoxes, RankingStrategy
from .joint import JointRanking
from .paper import PaperRanking
from .rules import RuleRanking

__all__ = [
    "UNKNOWN_INDEX",
    "DecisionRules",
    "JointRanking",
    "PaperRanking",
    "RankedBoxes",
    "RankingStrategy",
    "RuleRanking",
]

Strategy = RuleRanking | PaperRanking | JointRanking
