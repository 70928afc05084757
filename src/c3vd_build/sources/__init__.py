"""The sources of a build: raw data, or another built dataset."""
