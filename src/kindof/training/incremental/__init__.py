"""Exemplar selection and replay, which prevent forgetting in `learn`."""
