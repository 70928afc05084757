"""The `config` argument of the loaders."""

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset
from support.commands import build_dataset
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_raw_poses, read_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def write_config(tmp_path):
    def write_text(text):
        (tmp_path / "config.toml").write_text(text)
        return tmp_path / "config.toml"

    return write_text


@pytest.mark.parametrize(
    "config_text",
    ["stride = 2", "fps = 10\nstep = 2", "stride = 2\nstep = 1\nmin_motion = 1.9", f'include = ["{TEST_VIDEO}"]'],
)
def test_config_at_load_time_equals_build_with_that_config(
    raw_template, dataset_template, frames_template, output_directory, write_config, config_text
):
    config = write_config(config_text)
    build_dataset(raw_template, output_directory, "--config", config)
    columns = ("sequence", "frame_idx_prev", "frame_idx", "frame_idx_next")
    expected = sorted([row[column] for column in columns] for row in read_rows(output_directory))
    for root in (dataset_template, frames_template, output_directory):
        dataset = TripletDataset(root, None, config=config, columns=[])
        assert [[item[column] for column in columns] for item in dataset] == expected


def test_config_stride_applies_to_frames_and_clips(dataset_template, write_config):
    config = write_config("stride = 3")
    assert [frame for _, frame in FrameDataset(dataset_template, config=config).index] == [0, 3, 6, 9]
    clips = ClipDataset(dataset_template, length=3, config=config)
    assert [clip["frame_idx"].tolist() for clip in clips] == [[0, 3, 6], [3, 6, 9]]


def test_arguments_override_config(dataset_template, write_config):
    config = write_config("stride = 3\nmin_motion = 50")
    assert len(TripletDataset(dataset_template, stride=1, min_motion=0, config=config)) == 8


def test_config_min_motion_filters_clips(raw_template, dataset_template, write_config):
    positions_mm = read_raw_poses(raw_template / TRAIN_VIDEO)[:, :3, 3]
    translations_mm = np.linalg.norm(np.diff(positions_mm, axis=0), axis=1)
    expected_frames = np.flatnonzero(translations_mm >= 0.97).tolist()
    assert len(expected_frames) < 9
    clips = ClipDataset(dataset_template, length=2, config=write_config("min_motion = 0.97"))
    assert [frame for _, frame in clips.index] == expected_frames


def test_split_emptied_by_config_is_rejected(dataset_template, write_config):
    with pytest.raises(BadSettings, match=r"split='train'.*\bconfig\b"):
        FrameDataset(dataset_template, config=write_config(f'include = ["{VAL_VIDEO}"]'))


def test_build_only_settings_cause_a_warning(raw_template, dataset_template, output_directory, write_config):
    with (
        pytest.warns(UserWarning, match=r"size.320x256.*64x64") as caught_warnings,
        pytest.raises(BadSettings, match="stride=10"),
    ):
        TripletDataset(dataset_template, config="self-supervised")
    assert caught_warnings[0].filename == __file__
    with pytest.warns(UserWarning, match=r"view.fisheye"):
        ClipDataset(dataset_template, config=write_config('view = "fisheye"'))
    with pytest.warns(UserWarning, match="min_motion=1"):
        FrameDataset(dataset_template, config=write_config("min_motion = 1"))
    build_dataset(raw_template, output_directory, "--include", TRAIN_VIDEO, "--stride", 2, "--min-motion", 1)
    with pytest.warns(UserWarning, match=r"step.1\b.*\b2\b.*min_motion.0"):
        TripletDataset(output_directory, config=write_config("step = 1\nmin_motion = 0"))
