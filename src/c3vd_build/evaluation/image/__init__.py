"""Evaluation of rendered views: metrics and scoring."""
