"""No point of a scene depends on the frames that its readers hold out."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from c3vd_build import export
from c3vd_build.exporters import FORMATS
from c3vd_build.synthetic.writer import VIDEO_NAMES, write_raw_videos
from exporters.scene_helpers import read_point_cloud
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO
from support.files import hash_files
from support.reference_geometry import SMALL_CAMERA

# Frames 0 and 3 are not exported, so the positions 0, 7 and 8 are these frames.
HELD_OUT_FRAMES = [1, 9, 10]
SCENE_RANGES = [f"{TRAIN_VIDEO}:1-2", f"{TRAIN_VIDEO}:4-11"]


@pytest.fixture(scope="session")
def datasets_by_altered_frames(get_shared_directory):
    """Datasets of one video of 12 frames, in which the color and depth of some frames are altered."""
    altered_frames_by_name = {"none": [], "held_out": HELD_OUT_FRAMES, "last": [11]}

    def create(path):
        write_raw_videos(path / "raw", SMALL_CAMERA, frame_count=12)
        for name, frames in altered_frames_by_name.items():
            video = shutil.copytree(path / "raw" / VIDEO_NAMES[0], path / f"raw-{name}" / TRAIN_VIDEO)
            shutil.copy(path / "raw/camera_intrinsics.txt", video.parent)
            for frame in frames:
                for file in (video / f"rgb/{frame:04d}.png", video / f"depth/{frame:04d}_depth.tiff"):
                    Image.fromarray(np.array(Image.open(file)) // 2).save(file)
            build_dataset(video.parent, path / name, "--trust-poses")

    directory = get_shared_directory("altered-frames", create)
    return {name: directory / name for name in altered_frames_by_name}


@pytest.mark.parametrize("format_name", FORMATS)
def test_points_and_tracks_depend_only_on_other_frames(datasets_by_altered_frames, tmp_path, format_name):
    hashes = {}
    for name, dataset in datasets_by_altered_frames.items():
        (scene,) = export(dataset, tmp_path / name, format_name, include=SCENE_RANGES).written
        hashes[name] = hash_files(scene, "**/points*") | hash_files(scene, "sparse/0/images.*")
    assert hashes["held_out"] == hashes["none"]
    assert all(hashes["last"][name] != digest for name, digest in hashes["none"].items() if "points" in name)


def test_nerfstudio_evaluates_on_held_out_frames(datasets_by_altered_frames, tmp_path):
    (scene,) = export(datasets_by_altered_frames["none"], tmp_path, "nerfstudio", include=SCENE_RANGES).written
    transforms = json.loads((scene / "transforms.json").read_text())
    assert transforms["val_filenames"] == transforms["test_filenames"] == ["images/000001.png", "images/000010.png"]
    assert transforms["train_filenames"] == [f"images/{frame:06d}.png" for frame in (2, 4, 5, 6, 7, 8, 9, 11)]


@pytest.mark.parametrize("format_name", FORMATS)
def test_only_a_scene_of_one_frame_gets_random_points(dataset_template, tmp_path, format_name):
    result = export(dataset_template, tmp_path / "one", format_name, include=f"{TRAIN_VIDEO}:3-3")
    (scene,), (note,) = result.written, result.notes
    assert TRAIN_VIDEO in note and not (scene / "points.ply").exists()
    assert np.unique(read_point_cloud(scene / "random_points.ply")[1]).tolist() == [128]

    result = export(dataset_template, tmp_path / "two", format_name, include=f"{TRAIN_VIDEO}:3-4")
    assert not result.notes and len(read_point_cloud(result.written[0] / "points.ply")[0]) > 1000
