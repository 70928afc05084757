"""Integrity and geometry checks of a built dataset."""
