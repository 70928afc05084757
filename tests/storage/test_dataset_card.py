"""The dataset card, and loading of the dataset through it with `datasets`."""

import io
import re
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from c3vd_build import verify
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, read_raw_poses, read_rows, read_shard, write_raw_poses

TRIPLET_COLUMNS = (
    "dataset_name sequence frame_idx frame_idx_prev frame_idx_curr frame_idx_next rgb_prev rgb_curr rgb_next depth "
    "occlusion pose_curr2prev pose_curr2next K has_depth has_occlusion has_pose source_fps target_fps frame_stride"
)
FRAME_COLUMNS = (
    "dataset_name sequence frame_idx rgb depth occlusion pose_cam2world K has_depth has_occlusion has_pose source_fps"
)


def read_card(root):
    _, front_matter, text = (root / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front_matter), text


def get_verdicts(root):
    return [result.verdict for result in verify(root).videos.values()]


def export_tum(root, exit_code=0):
    return run_cli("export", root, root.parent / "scenes", "--format", "tum", exit_code=exit_code)


def list_exported_videos(root):
    return {path.parent.name for path in root.parent.glob("scenes/*/rgb")}


def run_card_example(root, monkeypatch):
    monkeypatch.chdir(root)
    exec(re.search(r"```python\n(.*?)```", read_card(root)[1], re.DOTALL)[1], namespace := {})
    return namespace


@pytest.mark.parametrize("streaming", [False, True])
def test_load_dataset_reads_every_demo_split(demo_directory, load_dataset, streaming):
    for split, texture in (("train", 1), ("val", 4), ("test", 3)):
        loaded = list(load_dataset(str(demo_directory / "out"), split=split, streaming=streaming))
        assert [row["frame_idx"] for row in loaded] == [1, 2, 3, 4, 5, 6]
        row = loaded[0]
        assert list(row) == TRIPLET_COLUMNS.split()
        assert (row["dataset_name"], row["sequence"]) == ("c3vdv2", f"c1_synthetic_t{texture}_v1")
        assert [(row[column].mode, row[column].size) for column in ("rgb_prev", "depth", "occlusion")] == [
            (mode, (512, 512)) for mode in ("RGB", "I;16", "L")
        ]
        focal = 0.5 / np.tan(np.radians(44.5))
        assert row["K"] == np.float32([focal, 0, 255.5 / 512, 0, focal, 255.5 / 512, 0, 0, 1]).tolist()


@pytest.mark.parametrize("streaming", [False, True])
def test_rebuild_invalidates_datasets_cache(raw_directory, built_dataset, load_dataset, streaming):
    def read_first_pose(split):
        return next(iter(load_dataset(str(built_dataset), split=split, streaming=streaming)))["pose_curr2next"]

    assert read_first_pose("train") != read_first_pose("val")
    write_raw_poses(raw_directory / TRAIN_VIDEO, read_raw_poses(raw_directory / VAL_VIDEO))  # the same counts and sizes
    build_dataset(raw_directory, built_dataset, "--trust-poses")
    assert read_first_pose("train") == read_first_pose("val")


def test_empty_split_is_omitted(raw_template, output_directory, load_dataset):
    build_dataset(raw_template, output_directory, "--exclude", VAL_VIDEO)
    assert {name: len(split) for name, split in load_dataset(str(output_directory)).items()} == {"train": 8, "test": 8}


def test_card_has_metadata_credit_and_statistics(dataset_template, raw_template):
    front_matter, text = read_card(dataset_template)
    assert (front_matter["license"], front_matter["task_categories"], front_matter["language"]) == (
        "cc-by-4.0",
        ["depth-estimation"],
        ["en"],
    )
    assert front_matter["tags"] == ["endoscopy", "colonoscopy", "depth", "pose", "medical"]
    assert front_matter["configs"][0]["data_files"][1] == {"split": "val", "path": "data/val/**/*.parquet"}
    assert [split["num_examples"] for split in front_matter["dataset_info"]["splits"]] == [8, 8, 8]
    assert all(fragment in text for fragment in ("Johns Hopkins University", "10.7281/T1/JC64MK", "Bobrow", "Golhar"))
    assert "val: 1 of 1 shape also in train" in text and "test: 0 of 1 shape also in train" in text
    steps = np.linalg.norm(np.diff(read_raw_poses(raw_template / TEST_VIDEO)[:, :3, 3], axis=0), axis=1)
    baselines = [*steps[:-1], *steps[1:]]
    assert f"{np.median(baselines):.3f} ({steps.min():.3f} to {steps.max():.3f})" in text


def test_demo_card_omits_c3vd_credit_and_example_runs(demo_directory, load_dataset, monkeypatch):
    assert "synthetic" in (text := read_card(demo_directory / "out")[1])
    assert not re.search("Hopkins|Bobrow|JC64MK", text)
    example = run_card_example(demo_directory / "out", monkeypatch)
    assert example["K"][0, 2] == 255.5 and 0.01 < np.median(example["depth_m"]) < 0.05
    assert 0.0005 < np.linalg.norm(example["prev_from_curr"][:3, 3]) < 0.002


def test_frames_layout_loads_and_works_in_every_command(
    frames_template, dataset_template, raw_template, output_directory, load_dataset, monkeypatch
):
    shutil.copytree(frames_template, output_directory)
    loaded = load_dataset(str(output_directory), split="val")
    assert loaded.column_names == FRAME_COLUMNS.split() and list(loaded["frame_idx"]) == list(range(10))
    expected_poses = read_raw_poses(raw_template / VAL_VIDEO)
    expected_poses[:, :3, 3] /= 1000
    np.testing.assert_allclose(np.reshape(list(loaded["pose_cam2world"]), (10, 4, 4)), expected_poses, atol=1e-8)
    assert np.array_equal(loaded[9]["rgb"], read_rows(dataset_template, VAL_VIDEO)[-1]["rgb_next"])
    assert run_card_example(output_directory, monkeypatch)["world_from_camera"].shape == (4, 4)
    assert not (output_directory / "frames").exists()
    assert get_verdicts(output_directory) == ["pass"] * 3
    run_cli("preview", output_directory)
    export_tum(output_directory)
    assert list_exported_videos(output_directory) == {TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO}


def test_frames_layout_applies_step(raw_template, output_directory):
    build_dataset(raw_template, output_directory, "--layout", "frames", "--step", 4)
    assert [row["frame_idx"] for row in read_rows(output_directory, VAL_VIDEO)] == [0, 4, 8]


def test_fisheye_view_stores_source_images(fisheye_template, raw_template, output_directory, load_dataset, monkeypatch):
    shutil.copytree(fisheye_template, output_directory)
    row = load_dataset(str(output_directory), split="train")[0]
    assert row["K"] is None
    stored = read_shard(next(output_directory.glob("data/train/*/*")))["rgb_curr"][0]["bytes"].as_py()
    assert stored == (raw_template / TRAIN_VIDEO / "rgb/0001.png").read_bytes()
    assert np.array_equal(row["depth"], Image.open(raw_template / TRAIN_VIDEO / "depth/0001_depth.tiff"))
    assert np.array_equal(row["occlusion"], Image.open(raw_template / TRAIN_VIDEO / "occlusions/0001_occlusion.png"))
    assert "65535" in read_card(output_directory)[1]
    assert run_card_example(output_directory, monkeypatch)["depth_m"].max() < 0.1
    assert get_verdicts(output_directory) == ["pass"] * 3
    run_cli("preview", output_directory)
    assert "pinhole" in export_tum(output_directory, exit_code=1)


@pytest.mark.parametrize("byte_offset", [-20, -5, 200])
def test_fisheye_view_does_not_copy_corrupt_png(raw_directory, output_directory, load_dataset, byte_offset):
    flip_bit(raw_directory / TRAIN_VIDEO / "rgb/0004.png", byte_offset)
    run_cli(raw_directory, output_directory, "--view", "fisheye", "--layout", "frames", "--workers", 1, "--skip-bad")
    for image in read_shard(next(output_directory.glob("data/train/*/*")))["rgb"].to_pylist():
        assert image["bytes"] != (raw_directory / TRAIN_VIDEO / "rgb/0004.png").read_bytes()
        Image.open(io.BytesIO(image["bytes"])).verify()


def test_color_only_video_has_null_labels_and_works_in_every_command(
    raw_directory, output_directory, load_dataset, monkeypatch
):
    for name in ("depth", "occlusions"):
        shutil.rmtree(raw_directory / TRAIN_VIDEO / name)
    (raw_directory / TRAIN_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, output_directory)
    row = load_dataset(str(output_directory), split="train")[0]
    assert [row[name] for name in ("depth", "occlusion", "pose_curr2prev", "pose_curr2next")] == [None] * 4
    assert [row[name] for name in ("has_depth", "has_occlusion", "has_pose")] == [False] * 3
    assert run_card_example(output_directory, monkeypatch)["rgb"].shape == (64, 64, 3)
    assert get_verdicts(output_directory) == ["unknown", "pass", "pass"]
    run_cli("preview", output_directory)
    assert TRAIN_VIDEO in export_tum(output_directory)
    assert list_exported_videos(output_directory) == {VAL_VIDEO, TEST_VIDEO}


@pytest.mark.parametrize(
    ("deleted_paths", "options", "expected_names"),
    [
        (["depth"], ["--size", 32], {"K", "occlusion", "prev_from_curr"}),
        (["occlusions"], ["--layout", "frames", "--size", 32], {"K", "depth_m", "world_from_camera"}),
        (["pose.txt"], ["--layout", "frames", "--size", 32], {"K", "depth_m", "occlusion"}),
        (["pose.txt", "occlusions"], ["--view", "fisheye"], {"depth_m"}),
        (["depth", "occlusions", "pose.txt"], ["--config", "master"], set()),
    ],
)
def test_example_runs_on_test_split_without_label(
    raw_template, output_directory, tmp_path, load_dataset, monkeypatch, deleted_paths, options, expected_names
):
    raw = tmp_path / "raw"
    shutil.copytree(raw_template / TEST_VIDEO, raw / TEST_VIDEO, ignore=shutil.ignore_patterns(*deleted_paths))
    shutil.copy(raw_template / "camera_intrinsics.txt", raw)
    run_cli(raw, output_directory, "--workers", 1, *options)
    example = run_card_example(output_directory, monkeypatch)
    assert example["row"]["sequence"] == TEST_VIDEO and example["rgb"].ndim == 3
    assert example.keys() & {"K", "depth_m", "occlusion", "prev_from_curr", "world_from_camera"} == expected_names
    assert ("`trajectories/`" in read_card(output_directory)[1]) == ("pose.txt" not in deleted_paths)


def test_card_lists_only_stored_videos_with_frame_counts_and_tags(create_batch, output_directory, tmp_path):
    config = tmp_path / "splits.toml"
    config.write_text(
        '[splits]\ntrain = ["c1_cecum_t1_v3:0-5", "c1_cecum_t2_v1"]\n'
        'test = ["c1_cecum_t1_v3:6-9", "c2_cecum_t3_v1", "private_video"]'
    )
    raw = create_batch("c1_cecum_t1_v3", "c1_cecum_t2_v1", "private_video")
    build_dataset(raw, output_directory, "--config", config, "--include", "*")
    run_cli("remove", output_directory, "c1_cecum_t2_v1", "private_video")
    text = read_card(output_directory)[1]
    assert re.findall(r"^\| `(\w+)` \| (\w+) \| (\d+) \| (\w*)", text, re.MULTILINE) == [
        ("c1_cecum_t1_v3", "train", "6", "debris"),
        ("c1_cecum_t1_v3", "test", "4", "debris"),
    ]
    assert not re.search("c1_cecum_t2_v1|c2_cecum_t3_v1|private_video", text)


@pytest.mark.parametrize("is_edited", [False, True], ids=["unedited", "edited"])
@pytest.mark.parametrize("is_pushed", [False, True], ids=["local", "pushed"])
def test_checksum_identifies_edits_without_build_state(fake_hub, built_dataset, is_pushed, is_edited):
    card_path = built_dataset / "README.md"
    if is_edited:
        card_path.write_text(card_path.read_text().replace("## Usage", "An added paragraph.\n\n## Usage"))
    if is_pushed:
        run_cli("push-to-hub", built_dataset, REPO_ID)
        card_path.write_bytes(fake_hub.read_file("README.md"))
    shutil.rmtree(built_dataset / ".c3vd-build")
    original_card = card_path.read_bytes()
    run_cli("remove", built_dataset, VAL_VIDEO)
    backups = [path.read_bytes() for path in built_dataset.glob("README.edited-*.md")]
    assert backups == ([original_card] if is_edited else [])


def test_released_card_is_updated_by_push_and_by_build_without_changes(fake_hub, create_batch, output_directory):
    shutil.copytree(PROJECT_ROOT / "tests/data/formats/3", output_directory)
    run_cli("push-to-hub", output_directory, REPO_ID)
    assert b"## Videos" in fake_hub.read_file("README.md")
    run_cli(create_batch(), output_directory)
    assert "## Videos" in read_card(output_directory)[1]
    assert [path.name for path in output_directory.glob("README*")] == ["README.md"]


@pytest.mark.parametrize(
    ("example", "import_count"), [("", 0), ("import os\n\nprint(os.sep)", 2), ("print(os.sep)", 1)]
)
def test_pushed_card_keeps_import_that_user_example_needs(fake_hub, built_dataset, example, import_count):
    with (built_dataset / "README.md").open("a") as file:
        file.write(f"\n```python\n{example}\n```\n")
    run_cli("push-to-hub", built_dataset, REPO_ID)
    card = fake_hub.read_file("README.md").decode()
    assert example in card and f'source = "{REPO_ID}"' in card
    assert card.count("import os\n") == import_count
