"""Cluster the unknown objects of an image collection by appearance, so that a user can name them."""

from kindof.discovery.discover import discover
from kindof.discovery.results import DetectedInstance, Discovery, Group, ImageInfo
from kindof.discovery.review import Review

__all__ = ["DetectedInstance", "Discovery", "Group", "ImageInfo", "Review", "discover"]
