"""Imports of evo, pycolmap and scikit-image, which have no wheels for Python 3.15."""

import importlib
import sys

import pytest


def import_test_library(module_name):
    """Import one of their modules. If it is missing, skip the test on Python 3.15+ and fail on 3.14."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip(module_name)
    return importlib.import_module(module_name)


def read_tum_trajectory_file(path):
    """Read a TUM trajectory file with evo."""
    return import_test_library("evo.tools.file_interface").read_tum_trajectory_file(path)
