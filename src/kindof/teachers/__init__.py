"""The teachers: SAM 2.1 locates objects, and SigLIP 2 embeds them. Only training runs them."""

from kindof.teachers.proposer import Teachers
from kindof.teachers.structures import TeacherBoxes
from kindof.teachers.vocabulary import Vocabulary

__all__ = ["TeacherBoxes", "Teachers", "Vocabulary"]
