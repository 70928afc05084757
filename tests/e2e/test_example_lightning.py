"""The Lightning recipe, on two gloo ranks."""

import os
import re
import sys
from importlib.util import find_spec

import cv2
import numpy as np
import pytest

from support.commands import build_dataset, run_subprocess
from support.constants import PROJECT_ROOT, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_rows
from support.reference_geometry import decode_depth_mm


def compute_abs_rel(checkpoint_path, rows):
    """Score the recipe's network in one process, without using the package."""
    import torch
    from torch.nn.functional import conv2d, pad

    weight_0, bias_0, weight_1, bias_1 = torch.load(checkpoint_path)["state_dict"].values()
    errors = []
    for row in rows:
        rgb = torch.tensor(cv2.resize(np.array(row["rgb"]), (80, 64))).permute(2, 0, 1) / 255
        features = conv2d(pad(rgb, (1, 1, 1, 1), mode="replicate"), weight_0, bias_0).relu()
        predicted_mm = 1000 * (conv2d(features, weight_1, bias_1)[0] - 4).exp().numpy()
        true_mm = decode_depth_mm(row["depth"])
        predicted_mm = cv2.resize(predicted_mm, true_mm.shape[::-1]).clip(max=100)[true_mm > 0]
        errors.append(np.mean(np.abs(predicted_mm / true_mm[true_mm > 0] - 1)))
    return np.mean(errors)


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_two_ranks_give_the_score_of_one_process(frames_template, tmp_path):
    config_path = tmp_path / "splits.toml"  # an odd frame count, which DistributedSampler pads
    config_path.write_text(f'[splits]\ntrain = ["{TRAIN_VIDEO}"]\nval = ["{VAL_VIDEO}:0-8"]')
    build_dataset(frames_template, tmp_path / "out", "--config", config_path)

    command = [sys.executable, PROJECT_ROOT / "scripts/examples/lightning_training.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = run_subprocess("out", "--epochs", 2, command=command, cwd=tmp_path, env=environment)

    frame_counts, scores = zip(*re.findall(r"abs_rel of (\d+) frames: ([\d.]+)", output), strict=True)
    assert frame_counts == ("8", "9", "9")  # the sanity check, and two epochs
    (checkpoint_path,) = tmp_path.glob("lightning_logs/**/*.ckpt")
    expected = compute_abs_rel(checkpoint_path, read_rows(tmp_path / "out", VAL_VIDEO))
    assert float(scores[-1]) == pytest.approx(expected, abs=2e-6)
