"""Warnings name a single misinterpreted video, and hints match the options that were passed."""

from warnings import catch_warnings

import numpy as np
import pytest

from c3vd_build import Scorer, evaluate
from c3vd_build.errors import BadSettings
from support.constants import TEST_VIDEO, VAL_VIDEO
from support.predictions import read_true_depths_mm, run_failing_evaluate, save_depths


def save_predictions(directory, dataset, video=TEST_VIDEO, transform=lambda depth: depth):
    predictions = {}
    for frame, truth_mm in read_true_depths_mm(dataset, video).items():
        noise = np.random.default_rng(frame).uniform(0.98, 1.02, truth_mm.shape)
        predictions[frame] = transform(np.where(truth_mm > 0, truth_mm, np.median(truth_mm)) * noise / 1000)
    save_depths(directory / video, predictions)


@pytest.mark.parametrize(
    ("transform", "diagnosis"),
    [(lambda depth: depth * 1000, "too large"), (np.reciprocal, "inverted"), (np.flipud, "flipped vertically")],
)
def test_warning_names_misinterpreted_video(frames_template, tmp_path, transform, diagnosis):
    save_predictions(tmp_path, frames_template, VAL_VIDEO)
    save_predictions(tmp_path, frames_template, TEST_VIDEO, transform)
    with catch_warnings(action="ignore"):
        result = evaluate(frames_template, tmp_path, split=["val", "test"], covers="view", inverse=False)
    warnings = result["warnings"]
    assert any(warning.startswith(f"{TEST_VIDEO}: ") and diagnosis in warning for warning in warnings)
    assert not any(warning.startswith(f"{VAL_VIDEO}: ") for warning in warnings)


def test_unit_hint_says_to_remove_alignment_none(frames_template, tmp_path):
    save_predictions(tmp_path, frames_template, transform=lambda depth: depth * 1000)
    output = run_failing_evaluate(frames_template, tmp_path, "--align=median", "--align=none")
    assert "remove --align none" in " ".join(output.split())


def test_inversion_hint_names_reversed_depth(frames_template, tmp_path):
    save_predictions(tmp_path, frames_template, transform=lambda depth: 0.2 - depth)
    output = run_failing_evaluate(frames_template, tmp_path, "--align=scale-shift")
    assert "negated or reversed depth" in " ".join(output.split())


def test_non_boolean_inverse_is_rejected(frames_template):
    with pytest.raises(BadSettings, match="inverse must be True, False or None"):
        Scorer(frames_template, inverse="no")
