"""The HTTP server, and its web page for predicting, reviewing discovered groups and learning them."""

from kindof.server.startup import serve

__all__ = ["serve"]
