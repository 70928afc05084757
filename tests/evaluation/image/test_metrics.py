"""Image metrics, against scikit-image and pytorch-msssim."""

import math

import cv2
import numpy as np
import pytest

from c3vd_build.evaluation.image.metrics import compute_image_metrics, compute_ms_ssim, compute_psnr, compute_ssim
from support.constants import REAL_DATA_DIRECTORY, requires_real_data
from support.optional_imports import import_test_library

SSIM_OPTIONS = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255, "channel_axis": 2}


def create_image_pair(height, width):
    """Return a noisy render and its truth, which has structure at every scale and saturated regions."""
    rng = np.random.default_rng(0)
    truth = sum(cv2.resize(rng.normal(50, 50, (size, size, 3)), (width, height)) for size in (4, 16, 64))
    prediction = truth * [0.7, 1, 1.1] + cv2.resize(rng.normal(0, 25, (20, 20, 3)), (width, height))
    prediction += rng.normal(0, 4, truth.shape)
    return prediction.clip(0, 255).astype(np.uint8), truth.clip(0, 255).astype(np.uint8)


def create_flat_image(value):
    return np.full((176, 176, 3), value, np.uint8)


def create_pair_with_inverted_channel():
    prediction, truth = create_image_pair(176, 176)
    prediction[..., 0] = 255 - truth[..., 0]
    return prediction, truth


def compute_reference_metrics(prediction, truth):
    skimage_metrics = import_test_library("skimage.metrics")
    torch = pytest.importorskip("torch")
    pytorch_msssim = pytest.importorskip("pytorch_msssim")
    tensors = [torch.tensor(image).permute(2, 0, 1)[None].double() for image in (prediction, truth)]
    return {
        "psnr": skimage_metrics.peak_signal_noise_ratio(truth, prediction),
        "ssim": skimage_metrics.structural_similarity(truth, prediction, **SSIM_OPTIONS),
        "ms_ssim": pytorch_msssim.ms_ssim(*tensors, data_range=255).item(),
    }


@pytest.mark.parametrize(
    "create_pair",
    [
        pytest.param(lambda: create_image_pair(161, 203), id="odd sizes"),
        pytest.param(lambda: create_image_pair(300, 170), id="even sizes"),
        pytest.param(lambda: (create_flat_image(254), create_flat_image(255)), id="saturated"),
        pytest.param(lambda: (create_flat_image(97), create_flat_image(255)), id="flat with an offset"),
        pytest.param(create_pair_with_inverted_channel, id="negative contrast term"),
    ],
)
def test_metrics_match_reference_libraries(create_pair):
    prediction, truth = create_pair()
    metrics = compute_image_metrics(prediction, truth)
    assert metrics == pytest.approx(compute_reference_metrics(prediction, truth), abs=1e-4)
    assert (compute_ssim(prediction, truth), compute_ms_ssim(prediction, truth)) == (
        metrics["ssim"],
        metrics["ms_ssim"],
    )


@requires_real_data
def test_metrics_match_reference_libraries_on_real_frames():
    paths = sorted((REAL_DATA_DIRECTORY / "v1/trans_t1_a").glob("*_color.png"))[:2]
    prediction, truth = (cv2.resize(cv2.imread(str(path)), (338, 270), interpolation=cv2.INTER_AREA) for path in paths)
    expected = compute_reference_metrics(prediction, truth)
    assert compute_image_metrics(prediction, truth) == pytest.approx(expected, abs=1e-4)


def test_rectangular_mask_scores_like_the_cropped_images():
    prediction, truth = create_image_pair(320, 240)
    region = np.s_[112:304, 32:208]
    mask = np.zeros(truth.shape[:2], bool)
    mask[region] = True
    expected = compute_reference_metrics(prediction[region], truth[region])
    metrics = compute_image_metrics(prediction, truth, mask)
    assert (metrics["psnr"], metrics["ssim"]) == pytest.approx((expected["psnr"], expected["ssim"]), abs=1e-4)


@pytest.mark.parametrize("radius", [50, 115])
def test_empty_pixels_do_not_inflate_ms_ssim_of_flat_images(radius):
    """A flat pair has the same score in every window. No window of the coarsest scale fits inside the mask."""
    prediction, truth = (np.full((256, 320, 3), value, np.uint8) for value in (60, 200))
    expected = compute_reference_metrics(prediction, truth)
    rows, columns = np.indices(truth.shape[:2])
    mask = np.hypot(rows - 128, columns - 160) < radius
    prediction[~mask] = truth[~mask] = 0
    assert compute_image_metrics(prediction, truth, mask) == pytest.approx(expected, abs=1e-4)


def test_unscored_pixels_affect_no_metric():
    prediction, truth = create_image_pair(301, 283)
    rows, columns = np.indices(truth.shape[:2])
    mask = np.hypot(rows - 150, columns - 141) < 165
    expected = compute_image_metrics(prediction, truth, mask)
    assert all(map(math.isfinite, expected.values()))
    prediction[~mask] = 255 - prediction[~mask]
    truth[~mask] = 0
    assert compute_image_metrics(prediction, truth, mask) == expected


def test_exact_copy_has_a_finite_psnr_above_every_imperfect_render():
    truth = np.zeros((512, 512, 3), np.uint8)
    best_imperfect = truth.copy()
    best_imperfect[0, 0, 0] = 1
    assert compute_psnr(best_imperfect, truth) == pytest.approx(107.09, abs=0.01)
    assert compute_image_metrics(truth, truth) == pytest.approx({"psnr": 110.1, "ssim": 1, "ms_ssim": 1}, rel=1e-4)


@pytest.mark.parametrize(
    ("height", "scored_row_count", "undefined_names"),
    [
        (160, 160, ["ms_ssim"]),
        (11, 11, ["ms_ssim"]),
        (10, 10, ["ssim", "ms_ssim"]),
        (200, 150, []),
        (200, 10, ["ssim", "ms_ssim"]),
        (200, 0, ["psnr", "ssim", "ms_ssim"]),
    ],
)
def test_metric_with_nothing_to_score_is_nan(height, scored_row_count, undefined_names):
    prediction, truth = create_image_pair(height, 200)
    mask = np.zeros(truth.shape[:2], bool)
    mask[:scored_row_count] = True
    metrics = compute_image_metrics(prediction, truth, mask)
    assert [name for name, value in metrics.items() if math.isnan(value)] == undefined_names
