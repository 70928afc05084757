"""Comparison of several methods' results, with confidence intervals and paired tests."""
