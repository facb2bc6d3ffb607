"""Heads map `Queries` to class and objectness scores, and define their losses."""

from kindof.heads.base import Head, HeadOutput, Layout, QueryTargets, Ranking
from kindof.heads.flat import FlatHead
from kindof.heads.prob import ProbHead
from kindof.heads.taro import TaroHead

__all__ = ["FlatHead", "Head", "HeadOutput", "Layout", "ProbHead", "QueryTargets", "Ranking", "TaroHead"]
