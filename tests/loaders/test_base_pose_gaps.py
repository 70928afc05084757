"""Loading videos with pose discontinuities or missing poses."""

import shutil

import numpy as np
import pytest

from c3vd_build import ClipDataset, FrameDataset, TripletDataset
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO
from support.files import read_raw_poses, write_raw_poses

CORRESPONDENCE_COLUMNS = ["flow_prev", "flow_next", "covisible_prev", "covisible_next"]
COLUMNS = ["depth", *CORRESPONDENCE_COLUMNS]


def list_frames(dataset):
    return [frame for _, frame in dataset.index]


def list_triplets(dataset):
    return [(item["frame_idx_prev"], item["frame_idx"], item["frame_idx_next"]) for item in dataset]


@pytest.mark.parametrize("layout", ["triplets", "frames"])
def test_no_item_spans_a_discontinuity(raw_directory, output_directory, layout):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[5:, :3, 3] += 100
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--skip-bad", "--layout", layout)
    assert len(FrameDataset(output_directory)) == 10
    assert list_frames(TripletDataset(output_directory)) == [1, 2, 3, 6, 7, 8]
    assert list_triplets(TripletDataset(output_directory, stride=2)) == [(0, 2, 4), (5, 7, 9)]
    assert list_triplets(TripletDataset(output_directory, baseline_mm=1.5)) == [(0, 2, 4), (5, 7, 9)]
    assert list_frames(ClipDataset(output_directory, length=2, stride=3)) == [0, 1, 5, 6]


def test_flow_and_covisibility_are_zero_without_poses(raw_directory, output_directory):
    (raw_directory / TRAIN_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    item = TripletDataset(output_directory, columns=COLUMNS)[3]
    assert item["valid"].any() and not item["has_pose"]
    assert not any(item[column].any() for column in CORRESPONDENCE_COLUMNS)
    np.testing.assert_array_equal(item["pose_curr2prev"], np.eye(4))


@pytest.mark.parametrize("layout", ["triplets", "frames"])
def test_missing_pose_affects_only_its_items_and_yields_no_nan(
    raw_directory, dataset_template, output_directory, layout
):
    shutil.rmtree(raw_directory / TRAIN_VIDEO / "depth")
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[4] = np.nan
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses[:-1])
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--layout", layout)
    frames = FrameDataset(output_directory)
    clips = ClipDataset(output_directory, length=3)
    triplets = TripletDataset(output_directory, columns=COLUMNS, min_motion=0.1)
    baseline_triplets = TripletDataset(output_directory, columns=COLUMNS, baseline_mm=0.5)

    assert [item["frame_idx"] for item in frames if not item["has_pose"]] == [4, 9]
    assert [item["frame_idx"] for item in triplets if not item["has_pose"]] == [3, 4, 5, 8]
    assert clips[3]["has_pose"].tolist() == [True, False, True]
    assert list_triplets(baseline_triplets) == [(0, 1, 2), (1, 2, 3), (2, 3, 5), (3, 5, 6), (5, 6, 7), (6, 7, 8)]
    np.testing.assert_array_equal(frames[5]["pose_cam2world"], FrameDataset(dataset_template)[5]["pose_cam2world"])
    for item in (*frames, *clips, *triplets, *baseline_triplets):
        assert all(np.isfinite(value).all() for value in item.values() if not isinstance(value, str))


@pytest.mark.filterwarnings("error::UserWarning")
def test_require_pose_excludes_items_with_a_nan_pose(raw_directory, output_directory):
    shutil.rmtree(raw_directory / TRAIN_VIDEO / "depth")
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[4] = np.nan
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    assert list_frames(TripletDataset(output_directory, require="pose")) == [1, 2, 6, 7, 8]
    assert list_frames(ClipDataset(output_directory, length=4, require="pose")) == [0, 5, 6]
