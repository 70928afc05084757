"""`augment`, compared with the synthetic scene ray-cast through the augmented item's K and pose."""

import copy

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset, augment, flip
from c3vd_build.synthetic.colon import cast_rays
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO

AUGMENTATIONS = [(20, 1.2, (5, 0)), (-135, 0.8, (-30.5, 12.25))]  # roll_degrees, zoom, shift_px
FRAME_COLUMNS = ["rgb", "depth", "occlusion", "normals", "filled"]
TRIPLET_COLUMNS = ["rgb_curr", "depth", "depth_prev", "flow_prev", "flow_next", "covisible_prev", "covisible_next"]


def create_pixel_coordinates(item):
    return np.moveaxis(np.indices(item["depth"].shape)[::-1], 0, -1)


def compute_rays(item):
    return np.insert(create_pixel_coordinates(item), 2, 1, -1) @ np.linalg.inv(item["K"].astype(float)).T


def render_ground_truth(item):
    world_from_camera_mm = item["pose_cam2world"].copy()
    world_from_camera_mm[:3, 3] *= 1000
    return cast_rays(*np.moveaxis(compute_rays(item), -1, 0), world_from_camera_mm)


@pytest.mark.parametrize(("size", "augmentation"), [(None, AUGMENTATIONS[0]), ((320, 200), AUGMENTATIONS[1])])
def test_augmented_frame_matches_ground_truth(demo_directory, size, augmentation):
    item = augment(FrameDataset(demo_directory / "out", columns=FRAME_COLUMNS, size=size)[3], *augmentation)
    expected, valid = render_ground_truth(item), item["valid"]
    error_mm = np.abs(item["depth"] * 1000 - expected.depth_mm)[valid]
    print(f"depth: median {np.median(error_mm):.4f} mm")
    assert np.median(error_mm) < 0.003 and np.quantile(error_mm, 0.9) < 0.02
    assert np.abs(item["rgb"].astype(float) - expected.rgb)[valid].mean() < 2
    assert ((item["occlusion"] > 0) == expected.is_occluding)[valid].mean() > 0.98

    points = compute_rays(item) * expected.depth_mm[..., None]
    normals = np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1))
    cosines = (normals * item["normals"]).sum(-1) / np.linalg.norm(normals, axis=-1)
    assert np.median(cosines[item["normals"].any(-1)]) > np.cos(np.radians(1))

    empty = ~item["filled"]
    assert 0 < empty.mean() < 0.7 and valid[~empty & (expected.depth_mm < 100)].mean() > 0.995
    assert not any(item[column][empty].any() for column in (*FRAME_COLUMNS, "valid"))
    np.testing.assert_array_equal(valid, item["depth"] > 0)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmented_triplet_has_consistent_poses_flow_and_covisibility(demo_directory, augmentation):
    dataset = TripletDataset(demo_directory / "out", stride=2, columns=TRIPLET_COLUMNS, size=(256, 200))
    item = augment(dataset[1], *augmentation)
    for side in ("next", "prev"):
        pose, covisible = item[f"pose_curr2{side}"], item[f"covisible_{side}"]
        points = (compute_rays(item) * item["depth"][..., None]) @ pose[:3, :3].T + pose[:3, 3]
        projected_px = (points @ item["K"].T)[..., :2] / points[..., 2:]
        expected_flow = projected_px - create_pixel_coordinates(item)
        assert np.median(np.abs(expected_flow - item[f"flow_{side}"])[item["valid"]]) < 0.002
        assert covisible.mean() > 0.3 and (np.abs(projected_px[covisible] - [127.5, 99.5]) < [128.1, 100.1]).all()
    sampled_depth = map_coordinates(item["depth_prev"], projected_px[covisible].T[::-1], order=1)
    assert np.median(np.abs(sampled_depth - points[covisible][:, 2])) < 1e-5


def test_covisibility_requires_flow_or_depth(dataset_template):
    def augment_covisibility(*extra_columns):
        item = TripletDataset(dataset_template, columns=["covisible_next", *extra_columns])[3]
        return augment(item, 10, 1.5)["covisible_next"]

    assert (augment_covisibility("depth") == augment_covisibility("flow_next")).mean() > 0.995
    with pytest.raises(BadSettings, match=r"covisible_next.*flow_next"):
        augment_covisibility()


def test_augmented_clip_equals_augmented_frames(dataset_template):
    clip = augment(ClipDataset(dataset_template, length=3, columns=FRAME_COLUMNS)[0], *AUGMENTATIONS[1])
    frame = augment(FrameDataset(dataset_template, columns=FRAME_COLUMNS)[2], *AUGMENTATIONS[1])
    for column, expected in frame.items():
        is_stacked = np.ndim(clip[column]) > np.ndim(expected)
        np.testing.assert_equal(clip[column][2] if is_stacked else clip[column], expected)


def test_augment_follows_pillow_conventions_and_does_not_modify_its_input(dataset_template):
    item = FrameDataset(dataset_template, columns=FRAME_COLUMNS)[0]
    original = copy.deepcopy(item)
    expected_rgb = Image.fromarray(item["rgb"]).rotate(90, translate=(5, -3))
    np.testing.assert_array_equal(augment(item, 90, shift_px=(5, -3))["rgb"], expected_rgb)
    np.testing.assert_equal(augment(item), original)
    assert augment(item, zoom=2)["K"][:2].tolist() == (item["K"][:2] * [2, 2, 1]).tolist()
    np.testing.assert_equal(item, original)


def test_flip_commutes_with_mirrored_augmentation(dataset_template):
    item = FrameDataset(dataset_template)[0]
    flipped_last = flip(augment(item, 25, 1.1, (7, 3)))
    flipped_first = augment(flip(item), -25, 1.1, (-7, 3))
    for column in ("K", "pose_cam2world"):
        np.testing.assert_allclose(flipped_last[column], flipped_first[column], atol=1e-9)


def test_depth_is_not_interpolated_across_edges():
    v, u = np.mgrid[:300, :300]
    depth = np.float32([0, 0.02, 0.021])[(u // 7 + (u + v) // 11) % 3]
    K = np.float32([[300, 0, 149.5], [0, 300, 149.5], [0, 0, 1]])
    augmented_depth = augment({"depth": depth, "K": K}, 33, 1.37, (0.3, 0.6))["depth"]
    assert np.unique(augmented_depth.astype(float).round(7)).tolist() == [0, 0.02, 0.021]


def test_missing_pose_stays_identity(raw_directory, output_directory):
    (raw_directory / TRAIN_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    clip = augment(ClipDataset(output_directory, length=2)[0], 30)
    np.testing.assert_array_equal(clip["pose_cam2world"], [np.eye(4)] * 2)


@pytest.mark.parametrize("transform", [flip, augment])
def test_transforms_reject_invalid_arrays(dataset_template, transform):
    item = TripletDataset(dataset_template, columns=TRIPLET_COLUMNS)[0]
    for column in ("rgb_curr", "flow_next"):
        with pytest.raises(BadSettings, match=rf"{column}.*\(\d, 64, 64\)"):
            transform(item | {column: np.moveaxis(item[column], -1, 0)})
    with pytest.raises(BadSettings, match=r"depth.*\(64, 64, 1\)"):
        transform(item | {"depth": item["depth"][..., None]})
    with pytest.raises(BadSettings, match=r"depth.*64 x 32"):
        transform(item | {"depth": item["depth"][::2]})
    with pytest.raises(BadSettings, match=r"\bK\b.*list"):
        transform(item | {"K": item["K"].tolist()})
    with pytest.raises(BadSettings, match=r"dict.*list"):
        transform([item, item])


def test_augment_accepts_tensor_arguments(dataset_template):
    torch = pytest.importorskip("torch")
    item = FrameDataset(dataset_template)[0]
    np.testing.assert_equal(augment(item, torch.ones(1), torch.ones(1) * 2, torch.ones(2)), augment(item, 1, 2, (1, 1)))


def test_augment_rejects_fisheye_item(fisheye_template):
    with pytest.raises(BadSettings, match="--view pinhole"):
        augment(FrameDataset(fisheye_template)[0], 10)


def test_augment_rejects_batched_intrinsics(dataset_template):
    item = FrameDataset(dataset_template)[0]
    with pytest.raises(BadSettings, match=r"\(1, 3, 3\)"):
        augment(item | {"K": item["K"][None]})


@pytest.mark.parametrize(
    ("name", "value"), [("zoom", 0), ("zoom", None), ("roll_degrees", np.nan), ("shift_px", 5), ("shift_px", (1, 2, 3))]
)
def test_augment_rejects_invalid_argument(dataset_template, name, value):
    with pytest.raises(BadSettings) as error_info:
        augment(FrameDataset(dataset_template)[0], **{name: value})
    assert f"{name}={value!r}" in str(error_info.value)
