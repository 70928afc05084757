"""Build options, config files and split patterns."""
