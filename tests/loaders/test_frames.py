"""`FrameDataset` and `ClipDataset`."""

import numpy as np
import pytest
from PIL import Image

from c3vd_build import BadSettings, ClipDataset, FrameDataset, decode_row
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import read_raw_poses, read_rows


def test_every_frame_has_labels_and_pose(dataset_template, frames_template, raw_template, load_dataset):
    frames = FrameDataset(dataset_template, "val")
    assert frames.index == [(VAL_VIDEO, frame) for frame in range(10)]
    np.testing.assert_equal(list(frames), [decode_row(row) for row in load_dataset(str(frames_template), split="val")])
    assert all(item["has_depth"] and item["has_occlusion"] and item["valid"].any() for item in frames)
    expected_position_mm = read_raw_poses(raw_template / VAL_VIDEO)[9, :3, 3]
    np.testing.assert_allclose(frames[9]["pose_cam2world"][:3, 3] * 1000, expected_position_mm)


def test_neighbor_only_frames_have_labels(raw_template, dataset_template, output_directory):
    build_dataset(raw_template, output_directory, "--stride", 3, "--step", 4, "--shard-rows", 1)
    all_frames = FrameDataset(dataset_template)
    np.testing.assert_equal(list(FrameDataset(output_directory)), [all_frames[frame] for frame in (0, 3, 6)])


def test_missing_depth_does_not_misalign_other_frames(raw_directory, dataset_template, output_directory):
    frames_without_depth = (0, 3, 4, 8)
    for frame in frames_without_depth:
        (raw_directory / TRAIN_VIDEO / f"depth/{frame:04d}_depth.tiff").unlink()
    build_dataset(raw_directory, output_directory)
    for item, reference_item in zip(FrameDataset(output_directory), FrameDataset(dataset_template), strict=True):
        assert item["has_depth"] == (reference_item["frame_idx"] not in frames_without_depth)
        np.testing.assert_array_equal(item["depth"], reference_item["depth"] * item["has_depth"])


def test_fisheye_view_marks_saturated_depth_invalid_and_has_fisheye_camera(raw_directory, output_directory):
    depth_path = raw_directory / TRAIN_VIDEO / "depth/0002_depth.tiff"
    depth_codes = np.array(Image.open(depth_path))
    depth_codes[100:110, 100:110] = 65535
    Image.fromarray(depth_codes).save(depth_path)
    run_cli(raw_directory, output_directory, "--view", "fisheye", "--workers", 1)
    assert np.array(read_rows(output_directory, TRAIN_VIDEO)[1]["depth"])[105, 105] == 65535
    dataset = FrameDataset(output_directory)
    np.testing.assert_array_equal(dataset[2]["valid"], (depth_codes > 0) & (depth_codes < 65535))
    assert dataset[2]["depth"][105, 105] == 0 and FrameDataset(output_directory, size=100)[2]["depth"].max() < 0.1
    assert dataset.camera(TRAIN_VIDEO).project(np.zeros(1), np.zeros(1), np.ones(1)) == (135.1, 108.2)


def test_clips_stack_frames_from_every_possible_start(dataset_template):
    clips = ClipDataset(dataset_template, length=3, stride=3)
    frames = FrameDataset(dataset_template)
    assert clips.index == [(TRAIN_VIDEO, first_frame) for first_frame in range(4)]
    clip = clips[1]
    assert clip["frame_idx"].tolist() == [1, 4, 7] and clip["sequence"] == TRAIN_VIDEO and clip["K"].shape == (3, 3)
    for column in ("rgb", "depth", "valid", "occlusion", "pose_cam2world"):
        np.testing.assert_array_equal(clip[column], [frames[frame][column] for frame in (1, 4, 7)])


def test_excessive_clip_length_error_names_the_maximum(dataset_template):
    with pytest.raises(BadSettings, match=r"length=11.*length=10"):
        ClipDataset(dataset_template, length=11)


@pytest.mark.parametrize("parameter", ["length", "stride"])
def test_clip_dataset_rejects_zero_frame_count(dataset_template, parameter):
    with pytest.raises(BadSettings, match=f"{parameter}=0"):
        ClipDataset(dataset_template, **{parameter: 0})
