"""`flip`, in the pinhole and fisheye views."""

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset, flip, warp
from support.constants import TRAIN_VIDEO

TRIPLET_COLUMNS = ["rgb_curr", "depth", "occlusion", "normals", "filled"]
TRIPLET_COLUMNS += [f"{name}_{side}" for name in ("rgb", "depth", "flow", "covisible") for side in ("prev", "next")]


@pytest.mark.parametrize("side", ["prev", "next"])
def test_flipped_triplet_is_geometrically_consistent(demo_directory, side):
    item = TripletDataset(demo_directory / "out", stride=2, columns=TRIPLET_COLUMNS, size=(320, 200))[0]
    flipped = flip(item)
    for column in ("rgb_curr", f"rgb_{side}", f"depth_{side}", f"covisible_{side}", "occlusion"):
        np.testing.assert_array_equal(flipped[column], item[column][:, ::-1])
    pose, valid = flipped[f"pose_curr2{side}"], flipped["valid"]
    assert np.linalg.det(pose) == pytest.approx(1)

    v, u = np.mgrid[:200, :320]
    points = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(flipped["K"]).T * flipped["depth"][..., None]
    projected = (points @ pose[:3, :3].T + pose[:3, 3]) @ flipped["K"].T
    expected_flow = projected[..., :2] / projected[..., 2:] - np.stack([u, v], -1)
    np.testing.assert_allclose(flipped[f"flow_{side}"][valid], expected_flow[valid], atol=0.01)

    normals = np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1))
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True) + 1e-30
    assert np.median((normals * flipped["normals"]).sum(-1)) > np.cos(np.radians(1))
    np.testing.assert_equal(flip(flipped), item)


def test_flipped_clip_equals_flipped_frames(dataset_template):
    columns = ["rgb", "depth", "normals", "occlusion"]
    clip = flip(ClipDataset(dataset_template, length=2, columns=columns)[0])
    frame = flip(FrameDataset(dataset_template, columns=columns)[1])
    for column in (*columns, "valid", "pose_cam2world"):
        np.testing.assert_array_equal(clip[column][1], frame[column])


def test_flipped_fisheye_item_warps_only_with_mirrored_camera(fisheye_template):
    dataset = TripletDataset(fisheye_template, columns=["depth", "depth_prev"], size=(200, 150))
    item, camera = dataset[2], dataset.camera(TRAIN_VIDEO)

    def warp_depth(item, camera):
        return warp(item["depth_prev"], item["depth"], item["pose_curr2prev"], camera).image

    expected = warp_depth(item, camera)
    flipped = flip(item)
    actual = warp_depth(flipped, dataset.camera(flipped["sequence"]))
    assert np.quantile(np.abs(actual - expected[:, ::-1]), 0.95) < 1e-6
    with pytest.raises(BadSettings, match=r"dataset\.camera"):
        warp_depth(flipped, camera)
    np.testing.assert_equal(flip(flipped), item)
    np.testing.assert_array_equal(warp_depth(flip(flipped), camera), expected)
