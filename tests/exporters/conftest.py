"""Datasets that the exporter tests share."""

import shutil

import numpy as np
import pytest
from PIL import Image

from exporters.scene_helpers import NEAR_PATCH_DEPTHS_MM
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO


@pytest.fixture(scope="session")
def extreme_depth_dataset(get_shared_directory, raw_template):
    """A dataset with empty pixels, depth beyond 100 mm in every frame, and depth below 1 mm in two frames.

    The directory `raw` beside it is its source.
    """

    def create(path):
        raw = shutil.copytree(raw_template, path / "raw")
        for file in (raw / TRAIN_VIDEO).glob("depth/*"):
            codes = np.array(Image.open(file))
            row, column = np.array(codes.shape) // 2
            codes[row - 12 : row, column - 12 : column] = 65535
            if nearest_mm := NEAR_PATCH_DEPTHS_MM.get(int(file.name[:4])):
                codes[row : row + 12, column : column + 12] = round(nearest_mm * 655.35)
            Image.fromarray(codes).save(file)
        build_dataset(raw, path / "out", "--fov", 120, "--include", TRAIN_VIDEO, "--layout", "frames")

    return get_shared_directory("extremes", create) / "out"


@pytest.fixture(scope="session")
def dataset_without_depth(get_shared_directory, raw_template):
    """The video of `extreme_depth_dataset`, with only color and poses."""

    def create(path):
        raw = shutil.copytree(raw_template, path / "raw", ignore=shutil.ignore_patterns("depth", "occlusion*", "*.obj"))
        build_dataset(raw, path / "out", "--fov", 120, "--include", TRAIN_VIDEO, "--layout", "frames")

    return get_shared_directory("depthless", create) / "out"
