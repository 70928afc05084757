"""The `info` command, and the summary that it prints."""

import csv
import json
import re
import sys
from itertools import pairwise

import pytest

from c3vd_build import FrameDataset
from fakes.hub import REPO_ID
from support.commands import CLI_COMMAND, build_dataset, run_cli, run_subprocess
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_manifest, read_raw_poses, write_raw_poses


def run_info(dataset):
    return json.loads(run_cli("info", dataset, "--json"))


def read_published_videos():
    """Return the catalog's rows of the 169 registered v2 videos, by name."""
    rows = csv.DictReader((PROJECT_ROOT / "src/c3vd_build/catalog/videos.csv").read_text().splitlines())
    return {row["name"]: row for row in rows if row["kind"] == "registered" and not row["name"].startswith("c0")}


def assert_counts_match_loader(dataset_directory):
    videos = run_info(dataset_directory)["videos"]
    items = list(FrameDataset(dataset_directory, split=None, columns=[]))
    assert videos.keys() == {item["sequence"] for item in items}
    for name, video in videos.items():
        video_items = [item for item in items if item["sequence"] == name]
        assert video["frame_count"] == len(video_items)
        assert video["labels"] == {
            label: sum(item[f"has_{label}"] for item in video_items) for label in ("depth", "occlusion", "pose")
        }


@pytest.fixture
def release_manifest(dataset_template):
    """A manifest with every registered v2 video at its published length."""
    manifest = read_manifest(dataset_template)
    entry = manifest["videos"][TRAIN_VIDEO]
    manifest["videos"] = {
        name: entry
        | {"frames": dict.fromkeys(entry["frames"], f"0-{int(row['frames']) - 1}"), "misaligned": False}
        | {"found": dict.fromkeys(entry["found"], int(row["frames"]))}
        | {"shards": [entry["shards"][0] | {"rows": int(row["frames"]), "frames": f"0-{int(row['frames']) - 1}"}]}
        | {"rows": int(row["frames"])}
        for name, row in read_published_videos().items()
    }
    return manifest


def test_json_has_settings_license_splits_and_videos(dataset_template):
    info = run_info(dataset_template)
    assert info["settings"].items() >= {"size": [64, 64], "layout": "triplets", "stride": 1}.items()
    assert f"license: {info['license']}\n" in (dataset_template / "README.md").read_text()
    assert list(info["splits"]) == ["train", "val", "test"]
    assert info["splits"]["val"].items() >= {"video_count": 1, "frame_count": 10, "row_count": 8}.items()
    video_splits = {name: video["split"] for name, video in info["videos"].items()}
    assert video_splits == {TRAIN_VIDEO: "train", VAL_VIDEO: "val", TEST_VIDEO: "test"}
    assert info["missing"] == [name for name in read_published_videos() if name not in video_splits]
    assert info["left_out"] == {} and info["commit"] is None


def test_counts_are_of_stored_frames(raw_directory, output_directory):
    next((raw_directory / TRAIN_VIDEO).glob("**/0004_depth.tiff")).unlink()
    (raw_directory / VAL_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, output_directory, "--stride", 2)

    assert_counts_match_loader(output_directory)
    rows = {line.split()[0]: line.split()[1:] for line in run_cli("info", output_directory).splitlines() if line}
    assert rows[TRAIN_VIDEO][:4] == ["train", "5", "depth", "(4),"]
    assert "pose" not in " ".join(rows[VAL_VIDEO])


def test_screening_video_with_tracking_error(raw_directory, output_directory):
    video_directory = (raw_directory / TRAIN_VIDEO).rename(raw_directory / "c1_full_t1_v1")
    for path in [*video_directory.glob("**/*_depth.tiff"), *video_directory.glob("**/*_occlusion.png")]:
        path.unlink()
    poses = read_raw_poses(video_directory)
    poses[4] = float("nan")
    write_raw_poses(video_directory, poses)
    build_dataset(raw_directory, output_directory, "--include", video_directory.name)

    video = run_info(output_directory)["videos"][video_directory.name]
    assert video["labels"] == {"depth": 0, "occlusion": 0, "pose": 9}
    assert video["tags"] == ["screening", "debris_on_lens", "polyp", "saturation", "textureless", "water_on_lens"]


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_every_format_is_summarized(version):
    dataset_directory = PROJECT_ROOT / "tests/data/formats" / version
    assert_counts_match_loader(dataset_directory)
    assert run_info(dataset_directory)["videos"]["c1_synthetic_t1_v1"]["has_estimated_counts"] == (version == "1")
    assert "c1_synthetic_t1_v1" in run_cli("info", dataset_directory)


def test_video_in_two_splits(create_batch, output_directory, tmp_path):
    config_path = tmp_path / "splits.toml"
    config_path.write_text(f'[splits]\ntrain = ["{TRAIN_VIDEO}:0-5"]\ntest = ["{TRAIN_VIDEO}:6-9"]')
    build_dataset(create_batch(TRAIN_VIDEO), output_directory, "--config", config_path)
    info = run_info(output_directory)
    assert info["videos"][TRAIN_VIDEO]["split"] is None
    assert {name: split["frame_count"] for name, split in info["splits"].items()} == {"train": 6, "test": 4}
    assert "train+test" in run_cli("info", output_directory)


def test_removed_video_is_left_out_and_not_missing(built_dataset):
    run_cli("remove", built_dataset, "*_cecum_t4_*")
    info = run_info(built_dataset)
    assert info["left_out"] == {name: "excluded" for name in read_published_videos() if "_cecum_t4_" in name}
    assert VAL_VIDEO not in [*info["videos"], *info["missing"]]
    assert re.search(f"excluded.*{VAL_VIDEO}", run_cli("info", built_dataset))


def test_full_release_fits_one_screen_without_its_files(release_manifest, tmp_path):
    release_manifest["videos"][TRAIN_VIDEO]["frames"]["depth"] = ""
    (tmp_path / "manifest.json").write_text(json.dumps(release_manifest))
    lines = run_cli("info", tmp_path).splitlines()
    assert len(lines) <= 45 and max(map(len, lines[1:])) <= 100

    marks_by_letter = dict(re.findall(r"\b(\w)=([\w ]+) \(", "\n".join(lines)))
    header = next(line for line in lines if line.split()[:1] == ["t1_v1"])
    column_ends = {match[0]: match.end() for match in re.finditer(r"\S+", header)}
    printed_videos = {}
    for line, next_line in pairwise([*lines, ""]):
        if shape := re.match(r"  (c\d_\w+)", line):
            mark_line = next_line if next_line.startswith("   ") else ""
            for column, end in column_ends.items():
                frame_count, letters = (text.ljust(end)[:end].split(" ")[-1] for text in (line, mark_line))
                if frame_count != "-":
                    marks = [marks_by_letter[letter] for letter in letters]
                    printed_videos[f"{shape[1]}_{column}"] = frame_count, marks
    info = run_info(tmp_path)
    assert len(printed_videos) == 169 and info["missing"] == []
    for name, row in read_published_videos().items():
        tags = ["debris"] * name.endswith("_v3") + ["misaligned"] * bool(row["misaligned"]) + row["tags"].split()
        assert info["videos"][name]["tags"] == tags
        assert printed_videos[name] == (row["frames"], tags + ["no depth"] * (name == TRAIN_VIDEO))


def test_grid_lists_rare_and_private_names(release_manifest, tmp_path):
    videos = release_manifest["videos"]
    videos |= dict.fromkeys(["c1_cecum_t1_v4", "c1_cecum_t1_v1_s1", "patient_7"], videos[TRAIN_VIDEO])
    (tmp_path / "manifest.json").write_text(json.dumps(release_manifest))
    output = run_cli("info", tmp_path)
    assert re.search(r"t1_v4\n  c1_cecum +218\n", output)
    assert "c1_cecum_t1_v1_s1:218" in output and "patient_7:218" in output


def test_many_reasons_are_shortened_and_sanitized(release_manifest, tmp_path):
    names = list(release_manifest["videos"])[:100]
    for name in names:
        del release_manifest["videos"][name]
    release_manifest["left_out"] = {name: f"\x1b[2J reason of {name}" for name in names}
    (tmp_path / "manifest.json").write_text(json.dumps(release_manifest))
    output = run_cli("info", tmp_path)
    assert len(output.splitlines()) <= 45 and "?[2J" in output
    assert run_info(tmp_path)["left_out"] == release_manifest["left_out"]


def test_hub_dataset_downloads_only_manifest(fake_hub, dataset_template):
    fake_hub.commit_dataset(dataset_template)
    info = run_info(REPO_ID)
    assert info | {"commit": None} == run_info(dataset_template)
    assert info["commit"][:8] in run_cli("info", REPO_ID)
    assert set(fake_hub.downloaded_paths) == {"manifest.json"}


def test_local_dataset_imports_no_parquet_or_hub_library(dataset_template):
    command = [sys.executable, "-X", "importtime", *CLI_COMMAND[1:]]
    lines = run_subprocess("info", dataset_template, command=command).splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "msgspec" in imported_modules
    assert imported_modules.isdisjoint({"pyarrow", "huggingface_hub", "loky", "tqdm"})


def test_directory_without_valid_manifest_is_error(tmp_path):
    assert "manifest.json" in run_cli("info", tmp_path, exit_code=1)
    (tmp_path / "manifest.json").write_text("{")
    assert "manifest.json" in run_cli("info", tmp_path, "--json", exit_code=1)
