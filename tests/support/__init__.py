"""Functions, constants and reference implementations that several test modules use."""
