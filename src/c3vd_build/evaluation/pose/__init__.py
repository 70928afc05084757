"""Trajectory evaluation: metrics and validation."""
