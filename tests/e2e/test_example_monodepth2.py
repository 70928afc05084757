"""The monodepth2 recipe runs, and its batches match the synthetic scene."""

import random
import re
import runpy
import sys

import numpy as np
import pytest

from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from support.commands import run_subprocess
from support.constants import PROJECT_ROOT

SCRIPT_PATH = PROJECT_ROOT / "scripts/examples/monodepth2_batches.py"


@pytest.fixture
def dataset_class():
    pytest.importorskip("torch")
    return runpy.run_path(str(SCRIPT_PATH))["Monodepth2Dataset"]


def render_frame(inputs, frame, scale):
    v, u = np.indices(inputs["color", 0, scale].shape[1:])
    rays = np.einsum("ij,jhw->ihw", inputs["inv_K", scale][:3, :3].double().numpy(), [u, v, np.ones_like(u)])
    return cast_rays(*rays, compute_camera_pose(0, frame))


def test_script_prints_batch_shapes_and_losses(demo_directory):
    pytest.importorskip("torch")
    printed = run_subprocess(SCRIPT_PATH, demo_directory / "out", command=[sys.executable])
    assert "('color_aug', -1, 3) (4, 3, 32, 40)" in printed and "('inv_K', 2) (4, 4, 4)" in printed
    assert "depth_gt (4, 1, 256, 320)" in printed
    true_pose_loss, identity_loss = map(float, re.findall(r"loss with .*: ([\d.]+)", printed))
    assert true_pose_loss < identity_loss


def test_every_scale_matches_the_synthetic_scene(dataset_class, demo_directory):
    inputs = dataset_class(demo_directory / "out", size=(160, 128), is_train=False, stride=2)[1]  # frames 1, 3 and 5
    assert np.median(np.abs(inputs["depth_gt"][0].numpy() - render_frame(inputs, 3, 0).depth_mm)) < 0.003
    for scale in range(4):
        width, height = 160 >> scale, 128 >> scale
        focal_px = width / 2 / np.tan(np.radians(89 / 2))
        expected_K = [[focal_px, 0, (width - 1) / 2, 0], [0, focal_px, (height - 1) / 2, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
        np.testing.assert_allclose(inputs["K", scale].numpy(), expected_K, atol=1e-4)
        for frame_id in (-1, 0, 1):
            color = inputs["color", frame_id, scale]
            expected_rgb = render_frame(inputs, 3 + 2 * frame_id, scale).rgb
            assert np.median(np.abs(color.permute(1, 2, 0).numpy() * 255 - expected_rgb)) < 1 + scale
            assert color.equal(inputs["color_aug", frame_id, scale])
    for frame_id in (-1, 1):
        expected_pose = np.linalg.solve(compute_camera_pose(0, 3 + 2 * frame_id), compute_camera_pose(0, 3))
        np.testing.assert_allclose(inputs["pose_gt", frame_id].numpy(), expected_pose, atol=1e-4)


def test_training_items_are_flipped_and_jittered_consistently(dataset_class, dataset_template, monkeypatch):
    monkeypatch.setitem(dataset_class.__getitem__.__globals__, "random", random.Random(1).random)
    original = dataset_class(dataset_template, size=64, is_train=False)[0]
    dataset = dataset_class(dataset_template, size=64)
    variants = set()
    for inputs in (dataset[0] for _ in range(8)):
        is_flipped = not inputs["depth_gt"].equal(original["depth_gt"])
        expected_color = original["color", 1, 0].flip(-1) if is_flipped else original["color", 1, 0]
        assert inputs["color", 1, 0].equal(expected_color)
        assert inputs["pose_gt", 1][0, 3] == original["pose_gt", 1][0, 3] * (-1 if is_flipped else 1)
        gains = [(inputs["color_aug", i, 0] / inputs["color", i, 0])[1].nanmedian().item() for i in (-1, 0, 1)]
        assert np.ptp(gains) < 1e-5
        variants.add((is_flipped, gains[0] != 1))
    assert len(variants) == 4
