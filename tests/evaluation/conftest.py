"""Fixtures for the evaluation tests. Session-scoped directories are shared between tests: never modify them."""

import shutil

import cv2
import pytest

from support.commands import run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO
from support.predictions import perturb_depth, read_true_depths_mm, save_depths
from support.reference_metrics import read_raw_depth_mm


@pytest.fixture
def prediction_directory(frames_template, tmp_path):
    """Perturbed depth predictions for the test split, in meters."""
    true_depths_mm = read_true_depths_mm(frames_template)
    depths_m = {index: perturb_depth(depth_mm, seed=index) / 1000 for index, depth_mm in true_depths_mm.items()}
    directory = tmp_path / "predictions"
    save_depths(directory / TEST_VIDEO, depths_m)
    return directory


@pytest.fixture
def raw_depths_mm(raw_template):
    """The ground-truth depth of TEST_VIDEO's raw fisheye frames, by frame index."""
    return {int(path.name[:4]): read_raw_depth_mm(path) for path in (raw_template / TEST_VIDEO).glob("depth/*")}


@pytest.fixture
def write_crop_config(tmp_path):
    """A function that writes a config with the crop [left, top, right, bottom], and returns its path."""

    def write_config(crop):
        path = tmp_path / "crop.toml"
        path.write_text(f'[evaluate]\ncrop = {crop}\ncovers = "view"')
        return path

    return write_config


@pytest.fixture(scope="session")
def far_depth_directory(get_shared_directory, raw_template):
    """Raw videos in raw/ and a fisheye dataset in out/. Each TEST_VIDEO frame has a patch of saturated depth."""

    def create_files(path):
        shutil.copytree(raw_template, path / "raw", ignore=shutil.ignore_patterns(TRAIN_VIDEO))
        for depth_path in (path / "raw" / TEST_VIDEO).glob("depth/*"):
            depth = cv2.imread(str(depth_path), cv2.IMREAD_UNCHANGED)
            depth[100:120, 125:150] = 65535
            cv2.imwrite(str(depth_path), depth)
        options = ["--view", "fisheye", "--layout", "frames", "--include", TEST_VIDEO, "--workers", 1]
        run_cli(path / "raw", path / "out", *options)

    return get_shared_directory("far-depth", create_files)
