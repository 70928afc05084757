"""The items of `TripletDataset`, and its sampling by stride, baseline and minimum motion."""

import shutil

import numpy as np
import pytest

from c3vd_build import BadSettings, FrameDataset, TripletDataset, decode_row
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import read_frame_indices, read_raw_poses, read_rows, write_raw_poses

warnings_as_errors = pytest.mark.filterwarnings("error::UserWarning")


def list_frames(dataset):
    return [frame for _, frame in dataset.index]


def list_triplets(dataset):
    return [(item["frame_idx_prev"], item["frame_idx"], item["frame_idx_next"]) for item in dataset]


def test_item_equals_stored_row_in_training_units(dataset_template, load_dataset):
    item = TripletDataset(dataset_template, "val")[2]
    row = read_rows(dataset_template, VAL_VIDEO)[2]
    assert list(item) == [*row, "valid"]
    for column in ("rgb_prev", "rgb_curr", "rgb_next", "occlusion"):
        np.testing.assert_array_equal(item[column], np.array(row[column]), strict=True)
    assert item["depth"].dtype == np.float32 and item["rgb_curr"].flags.writeable
    np.testing.assert_allclose(item["depth"], np.array(row["depth"]) / 655350, rtol=1e-6)
    np.testing.assert_array_equal(item["valid"], np.array(row["depth"]) > 0)
    assert item["pose_curr2prev"].ravel().tolist() == row["pose_curr2prev"]
    assert item["K"][:, 2].tolist() == [31.5, 31.5, 1]
    streamed_row = list(load_dataset(str(dataset_template), split="val", streaming=True))[2]
    np.testing.assert_equal(decode_row(streamed_row), item)


def test_unlabeled_items_collate_with_labeled_items(raw_directory, output_directory):
    shutil.copytree(raw_directory / TRAIN_VIDEO / "rgb", raw_directory / "c1_cecum_t2_v1/rgb")
    build_dataset(raw_directory, output_directory)
    dataset = TripletDataset(output_directory)
    labeled, unlabeled = dataset[0], dataset[-1]
    assert not (unlabeled["has_depth"] or unlabeled["has_pose"] or unlabeled["valid"].any())
    for column in labeled:
        assert type(labeled[column]) is type(unlabeled[column])
        assert np.shape(labeled[column]) == np.shape(unlabeled[column])
        assert np.asarray(labeled[column]).dtype == np.asarray(unlabeled[column]).dtype


def test_stride_at_load_time_equals_build_with_that_stride(
    raw_template, dataset_template, output_directory, load_dataset
):
    build_dataset(raw_template, output_directory, "--stride", 3, "--step", 1)
    items = list(TripletDataset(dataset_template, stride=3))
    assert [item["frame_idx"] for item in items] == [3, 4, 5, 6]  # frames 0 and 9 are stored only as neighbors
    np.testing.assert_equal(items, [decode_row(row) for row in load_dataset(str(output_directory), split="train")])


def test_empty_result_error_names_the_argument_and_available_strides(raw_template, output_directory):
    build_dataset(raw_template, output_directory, "--stride", 2)
    with pytest.raises(BadSettings, match="stride=3") as error_info:
        TripletDataset(output_directory, stride=3)
    assert error_info.value.hint.endswith(": 2, 4.")
    with pytest.raises(BadSettings, match="min_motion=50"):
        TripletDataset(output_directory, min_motion=50)
    with pytest.raises(BadSettings, match="baseline_mm=50"):
        TripletDataset(output_directory, baseline_mm=50)


def test_invalid_baseline_is_rejected(dataset_template):
    with pytest.raises(BadSettings, match=r"stride=1.*baseline_mm=2"):
        TripletDataset(dataset_template, stride=1, baseline_mm=2)
    with pytest.raises(BadSettings, match="baseline_mm=0"):
        TripletDataset(dataset_template, baseline_mm=0)


@pytest.mark.parametrize("argument", ["min_motion", "baseline_mm", "stride"])
@pytest.mark.parametrize("value", ["2", (1, 2), -1, float("nan")])
def test_invalid_number_is_rejected(dataset_template, argument, value):
    with pytest.raises(BadSettings, match=f"Invalid {argument}="):
        TripletDataset(dataset_template, **{argument: value})


def test_min_motion_at_load_time_equals_build_filter(raw_template, dataset_template, output_directory):
    build_dataset(raw_template, output_directory, "--min-motion", 0.97)
    items = TripletDataset(dataset_template, min_motion=0.97)
    assert [item["frame_idx"] for item in items] == read_frame_indices(output_directory)


def test_baseline_selects_nearest_sufficiently_distant_frames(raw_template, dataset_template):
    positions_mm = read_raw_poses(raw_template / TRAIN_VIDEO)[:, :3, 3]
    expected = []
    for center_frame in range(10):
        distant_frames = np.flatnonzero(np.linalg.norm(positions_mm - positions_mm[center_frame], axis=1) >= 2)
        prev_frames = distant_frames[distant_frames < center_frame].tolist()
        next_frames = distant_frames[distant_frames > center_frame].tolist()
        if prev_frames and next_frames:
            expected.append((prev_frames[-1], center_frame, next_frames[0]))
    assert list_triplets(TripletDataset(dataset_template, baseline_mm=2, columns=[])) == expected != []


@warnings_as_errors
def test_baseline_omits_triplets_whose_neighbor_was_dropped(raw_directory, dataset_template, output_directory):
    corrupt_frames = {4, 5}
    for frame in corrupt_frames:
        (raw_directory / TRAIN_VIDEO / f"rgb/{frame:04d}.png").write_bytes(b"corrupt")
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--skip-bad")
    all_triplets = list_triplets(TripletDataset(dataset_template, baseline_mm=0.5))
    expected = [triplet for triplet in all_triplets if corrupt_frames.isdisjoint(triplet)]
    assert list_triplets(TripletDataset(output_directory, baseline_mm=0.5)) == expected != []


@warnings_as_errors
@pytest.mark.parametrize(
    ("build_options", "has_discontinuity"),
    [("--stride 2 --step 2", False), ("--min-motion 0.97", False), ("--stride 2 --step 1", True)],
)
def test_layouts_agree_on_frames_that_both_store(raw_directory, tmp_path, build_options, has_discontinuity):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[3:, :3, 3] += 100 * has_discontinuity
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    roots = [tmp_path / "triplets", tmp_path / "frames"]
    for root in roots:
        build_dataset(
            raw_directory, root, "--include", TRAIN_VIDEO, "--skip-bad", "--layout", root.name, *build_options.split()
        )
    common_frames = set.intersection(*(set(list_frames(FrameDataset(root))) for root in roots))

    def list_common_triplets(root, options):
        try:
            triplets = list_triplets(TripletDataset(root, columns=[], **options))
        except BadSettings:
            return []
        return [triplet for triplet in triplets if common_frames.issuperset(triplet)]

    option_sets = [{}, {"stride": 1}, {"stride": 2}, {"stride": 3}, {"min_motion": 0}, {"baseline_mm": 1.5}]
    from_triplets, from_frames = ([list_common_triplets(root, options) for options in option_sets] for root in roots)
    assert from_triplets == from_frames and any(from_triplets)


@warnings_as_errors
def test_build_step_and_min_motion_apply_only_at_build_stride(raw_template, output_directory):
    common_arguments = [raw_template, output_directory, "--include", TRAIN_VIDEO]
    build_dataset(*common_arguments, "--stride", 2, "--step", 3, "--min-motion", 1.5)
    assert list_frames(TripletDataset(output_directory)) == [2, 5]
    assert list_frames(TripletDataset(output_directory, stride=2, min_motion=0)) == [2, 5]
    assert list_frames(TripletDataset(output_directory, stride=1)) == [3, 4]
    build_dataset(*common_arguments, "--stride", 1, "--step", 2, "--min-motion", 0.1, "--overwrite")
    assert list_frames(TripletDataset(output_directory, min_motion=0)) == [1, 3, 5, 7]


@warnings_as_errors
def test_frame_spacing_above_build_stride_is_reported(raw_template, tmp_path):
    for stride in (1, 2):
        options = ["--include", TRAIN_VIDEO, "--layout", "frames", "--stride", stride, "--step", 3]
        build_dataset(raw_template, tmp_path / f"stride-{stride}", *options)
    with pytest.warns(UserWarning, match="stride=3") as caught_warnings:
        assert list_triplets(TripletDataset(tmp_path / "stride-1")) == [(0, 3, 6), (3, 6, 9)]
    assert caught_warnings[0].filename == __file__
    with pytest.raises(BadSettings, match=r"'train'.*stride=2") as error_info:
        TripletDataset(tmp_path / "stride-2")
    assert error_info.value.hint.endswith(": 3.")
