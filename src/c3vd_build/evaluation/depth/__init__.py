"""Depth evaluation: alignment, metrics, validation and scoring."""
