"""Reference implementations of published depth evaluation protocols, on raw files. Depth is in millimetres."""

import cv2
import numpy as np
from PIL import Image

from support.reference_geometry import decode_depth_mm


def compute_depth_metrics(prediction, ground_truth):
    """Compute the standard depth metrics over all elements of two arrays of equal shape."""
    ratio = np.maximum(prediction / ground_truth, ground_truth / prediction)
    return {
        "abs_rel": np.mean(np.abs(prediction - ground_truth) / ground_truth),
        "sq_rel_mm": np.mean((prediction - ground_truth) ** 2 / ground_truth),
        "rmse_mm": np.sqrt(np.mean((prediction - ground_truth) ** 2)),
        "rmse_log": np.sqrt(np.mean((np.log(prediction) - np.log(ground_truth)) ** 2)),
        "mae_mm": np.mean(np.abs(prediction - ground_truth)),
        **{f"delta{power}": np.mean(ratio < 1.25**power) for power in (1, 2, 3)},
        "log10": np.mean(np.abs(np.log10(prediction) - np.log10(ground_truth))),
        "silog": 100 * np.std(np.log(prediction) - np.log(ground_truth)),
    }


def average_metrics(results):
    """Average a list of metric dicts by key."""
    return {key: np.mean([result[key] for result in results]) for key in results[0]}


def read_raw_depth_mm(path):
    return decode_depth_mm(Image.open(path))


def score_endodac(ground_truth, inverse_depth):
    """Score one frame as EndoDAC does: crop the ground truth, resize the inverse depth, and scale by the median."""
    ground_truth = ground_truth[180:900, 200:1150]
    prediction = 1 / cv2.resize(inverse_depth, (950, 720))
    valid_mask = (ground_truth > 0.001) & (ground_truth < 100)
    ground_truth, prediction = ground_truth[valid_mask], prediction[valid_mask]
    prediction = prediction * np.median(ground_truth) / np.median(prediction)
    return compute_depth_metrics(np.clip(prediction, 0.001, 100), ground_truth)


def score_endostreamdepth(ground_truth, prediction):
    """Score one frame as EndoStreamDepth does: resize the ground truth to the prediction, with no alignment."""
    size = prediction.shape[::-1]
    has_depth = cv2.resize((ground_truth > 0).astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
    ground_truth = cv2.resize(ground_truth, size, interpolation=cv2.INTER_AREA)
    valid_mask = (has_depth > 0) & (prediction > 0)
    return compute_depth_metrics(np.clip(prediction[valid_mask], 0, 100), ground_truth[valid_mask])
