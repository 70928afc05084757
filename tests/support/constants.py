"""Paths, video names and skip markers."""

import os
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
REAL_DATA_DIRECTORY = Path(os.environ.get("C3VD_REAL_DATA") or "absent")
DOI = "doi:10.7281/T1/JC64MK"

# The videos of the `raw_template` fixture, named for their default splits.
TRAIN_VIDEO = "c1_cecum_t1_v1"
VAL_VIDEO = "c1_cecum_t4_v1"
TEST_VIDEO = "c1_rectum_t3_v1"

requires_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason="C3VD_REAL_DATA is not set to a directory of real frames"
)
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux signals and mounts")
