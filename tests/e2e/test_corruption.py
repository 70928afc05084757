"""A corrupt file of a dataset costs only the images that it no longer holds, and no hint loses data."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow.parquet as pq
import pytest

from c3vd_build import build
from support.commands import KILL_AT_RENAME_SCRIPT, build_dataset, run_cli, run_subprocess
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, hash_files, read_manifest, read_shard

IMAGE_COLUMNS = {"rgb_prev": -1, "rgb_curr": 0, "rgb_next": 1, "rgb": 0, "depth": 0, "occlusion": 0}  # frame offsets


def derive_dataset(source, output_directory, *options, exit_code=0):
    return run_cli(source, output_directory, "--workers", 1, "--include", VAL_VIDEO, *options, exit_code=exit_code)


def find_shard(root, directory="data"):
    return min(root.glob(f"{directory}/val/{VAL_VIDEO}/*.parquet"))


def read_images(root):
    """Map (modality, frame) to the PNG bytes, for VAL_VIDEO."""
    rows = [row for path in root.glob(f"*/val/{VAL_VIDEO}/*.parquet") for row in read_shard(path).to_pylist()]
    return {
        (column.split("_")[0], row["frame_idx"] + offset): row[column]["bytes"]
        for row in rows
        for column, offset in IMAGE_COLUMNS.items()
        if row.get(column)
    }


def corrupt_image(path, column, row_index):
    """Flip a bit in the first copy of that cell's image."""
    image = read_shard(path)[column][row_index]["bytes"].as_py()
    flip_bit(path, path.read_bytes().index(image) + len(image) // 2)


@pytest.fixture
def source(frames_template, tmp_path):
    return shutil.copytree(frames_template, tmp_path / "source")


@pytest.mark.parametrize("options", [[], ["--layout", "frames", "--size", 32]])
@pytest.mark.parametrize("pattern", ["data/val/*/*", "frames/val/*/*", f"trajectories/{VAL_VIDEO}.txt"])
def test_corrupt_file_fails_only_its_video_and_offers_skip_bad(built_dataset, tmp_path, options, pattern):
    path = next(built_dataset.glob(pattern))
    flip_bit(path, path.stat().st_size - 20)
    output = run_cli(built_dataset, tmp_path / "new", "--workers", 1, *options, exit_code=1)
    assert str(path) in output and "--skip-bad" in output
    assert set(read_manifest(tmp_path / "new")["videos"]) == {TRAIN_VIDEO, TEST_VIDEO}


@pytest.mark.parametrize(
    ("column", "lost_images"), [("depth", {("depth", 4)}), ("rgb", {("rgb", 4), ("depth", 4), ("occlusion", 4)})]
)
def test_hint_of_verify_keeps_intact_images_until_source_is_restored(
    source, frames_template, tmp_path, monkeypatch, column, lost_images
):
    monkeypatch.chdir(tmp_path)
    corrupt_image(find_shard(source), column, 4)
    command = run_cli("verify", source, exit_code=1).rpartition(": c3vd-build ")[2]
    assert str(find_shard(source)) in run_cli(*shlex.split(command), "--workers", 1)
    new = tmp_path / "NEW"
    original_images = read_images(frames_template)
    assert read_images(new) == {key: image for key, image in original_images.items() if key not in lost_images}
    run_cli("verify", new)
    assert "up to date" in run_cli(*shlex.split(command), "--workers", 1)
    derive_dataset(new, tmp_path / "again", "--shard-rows", 4)
    assert read_images(tmp_path / "again") == read_images(new)

    shutil.copy(find_shard(frames_template), find_shard(source))
    run_cli(source, new, "--workers", 1)
    assert hash_files(new) == hash_files(frames_template)


def test_master_gives_same_rows_as_raw_data_with_that_image_corrupt(raw_directory, tmp_path):
    derive_dataset(raw_directory, master := tmp_path / "master", "--config", "master")
    corrupt_image(find_shard(master), "rgb", 4)
    flip_bit(raw_directory / VAL_VIDEO / "rgb/0004.png")
    derive_dataset(master, tmp_path / "derived", "--size", 64, "--skip-bad", "--workers", 2)
    derive_dataset(raw_directory, tmp_path / "direct", "--size", 64, "--skip-bad")
    assert hash_files(tmp_path / "derived", "*/val/**/*") == hash_files(tmp_path / "direct", "*/val/**/*")
    assert read_manifest(tmp_path / "derived")["videos"][VAL_VIDEO]["rows"] == 5


@pytest.mark.parametrize("options", [[], ["--skip-bad"]])
@pytest.mark.parametrize("pattern", ["data/val/*/*", f"meshes/{VAL_VIDEO}.obj.gz"])
def test_dry_run_reports_truncated_file_as_build_does(source, output_directory, pattern, options):
    path = next(source.glob(pattern))
    os.truncate(path, path.stat().st_size // 2)
    exit_code = 0 if options else 1
    dry_run_output = derive_dataset(source, output_directory, *options, "--dry-run", exit_code=exit_code)
    assert str(path) in dry_run_output and not output_directory.exists()
    output = derive_dataset(source, output_directory, *options, exit_code=exit_code)
    assert re.findall(r"val +(\d+) row", dry_run_output) == re.findall(r"val +(\d+) row", output)


def test_triplet_dataset_uses_intact_copy(built_dataset, dataset_template, tmp_path):
    corrupt_image(find_shard(built_dataset, "frames"), "rgb", 0)
    path = find_shard(built_dataset)
    image = read_shard(find_shard(dataset_template))["rgb_curr"][5]["bytes"].as_py()
    for _ in range(2):  # rgb_prev and rgb_curr
        flip_bit(path, path.read_bytes().index(image) + 100)
    run_cli(built_dataset, tmp_path / "new", "--skip-bad", "--workers", 1)
    assert hash_files(tmp_path / "new") == hash_files(dataset_template)


def test_bit_flip_outside_images_costs_nothing(source, frames_template, tmp_path):
    path = find_shard(source)
    content = path.read_bytes()
    first_png = content.index(b"\x89PNG")
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    offsets = [0, 7, content.index(VAL_VIDEO.encode()), first_png - 25, first_png - 3, first_png, len(content) - 1]
    offsets += [len(content) - 7, content.index(b"rgb", footer_start), footer_start - 1000]
    for offset in offsets:
        flip_bit(path, offset)
        derive_dataset(source, tmp_path / str(offset), "--skip-bad")
        assert find_shard(tmp_path / str(offset)).read_bytes() == content, offset
        flip_bit(path, offset)


def test_overwrite_keeps_intact_video_that_contains_salvaged_data(source, frames_template, tmp_path):
    output_directory = shutil.copytree(frames_template, tmp_path / "output")
    corrupt_image(find_shard(source), "rgb", 4)
    run_cli(source, output_directory, "--skip-bad", "--overwrite", "--workers", 1)
    assert hash_files(output_directory) == hash_files(frames_template)

    corrupt_image(find_shard(output_directory), "rgb", 6)
    run_cli(source, output_directory, "--skip-bad", "--overwrite", "--workers", 1)
    assert read_images(output_directory).keys() & {("rgb", 4), ("rgb", 6)} == {("rgb", 6)}


def test_summary_lists_labels_of_dropped_row(source, tmp_path):
    corrupt_image(find_shard(source), "rgb", 4)
    assert "depth of frames 4; occlusion of frames 4" in derive_dataset(source, tmp_path / "new", "--skip-bad")


def test_hint_of_verify_names_format_1_video_that_cannot_be_salvaged(tmp_path):
    source = shutil.copytree(PROJECT_ROOT / "tests/data/formats/1", tmp_path / "source")
    name, entry = next(iter(read_manifest(source)["videos"].items()))
    flip_bit(source / entry["shards"][0]["path"])
    output = run_cli("verify", source, exit_code=1)
    assert f"all of {name} is omitted" in output and "all intact data" not in output


def test_truncated_shard_with_row_groups_keeps_its_complete_images(raw_template, tmp_path, monkeypatch):
    monkeypatch.setattr("c3vd_build.storage.parquet_writer._MAX_ROWS_PER_GROUP", 4)
    with ThreadPoolExecutor(1) as executor:
        build(raw_template, tmp_path / "source", size=64, layout="frames", include=[VAL_VIDEO], executor=executor)
    images = read_images(tmp_path / "source")
    path = find_shard(tmp_path / "source")
    assert pq.read_metadata(path).num_row_groups == 3
    content = path.read_bytes()
    path.write_bytes(content[: content.index(images["rgb", 9]) + 100])
    derive_dataset(tmp_path / "source", tmp_path / "new", "--skip-bad")
    assert read_images(tmp_path / "new") == {key: images[key] for key in images if key[1] < 8 or key == ("rgb", 8)}


@pytest.mark.parametrize(
    "replacement", [None, "", "shard-00001.parquet", f"../../train/{TRAIN_VIDEO}/shard-00000.parquet"]
)
def test_missing_or_replaced_shard_costs_only_its_frames(frames_template, tmp_path, replacement):
    source = tmp_path / "source"
    run_cli(frames_template, source, "--shard-rows", 5, "--workers", 1)
    images = read_images(source)
    path = find_shard(source)
    path.unlink()
    if replacement is not None:
        path.write_bytes((path.parent / replacement).read_bytes() if replacement else b"")
    assert "--skip-bad" in derive_dataset(source, tmp_path / "new", exit_code=1)
    derive_dataset(source, tmp_path / "new", "--skip-bad")
    assert read_images(tmp_path / "new") == {key: image for key, image in images.items() if key[1] >= 5}


@pytest.mark.parametrize("template_name", ["frames_template", "dataset_template"])
def test_corrupt_trajectory_and_mesh_cost_no_image(request, tmp_path, template_name):
    template = request.getfixturevalue(template_name)
    source, new = shutil.copytree(template, tmp_path / "source"), tmp_path / "new"
    trajectory_path = f"trajectories/{VAL_VIDEO}.txt"
    flip_bit(source / trajectory_path)
    flip_bit(source / f"meshes/{VAL_VIDEO}.obj.gz")
    output = derive_dataset(source, new, "--skip-bad")
    assert trajectory_path in output and f"{VAL_VIDEO}.obj.gz" in output
    assert read_images(new) == read_images(template)
    run_cli("verify", new)
    has_poses = template_name == "frames_template"
    assert set(read_shard(find_shard(new))["has_pose"].to_pylist()) == {has_poses}
    if has_poses:
        np.testing.assert_allclose(np.loadtxt(new / trajectory_path), np.loadtxt(template / trajectory_path), atol=1e-8)


@pytest.mark.parametrize("pattern", ["data/val/*/*", "trajectories/*", "meshes/*"])
def test_moving_corrupt_file_out_lets_build_repair_it(
    built_dataset, raw_directory, dataset_template, tmp_path, pattern
):
    flip_bit(path := next(built_dataset.glob(pattern)))
    assert "delete" not in run_cli("verify", built_dataset, exit_code=1).lower()
    path.rename(tmp_path / "corrupt")
    build_dataset(raw_directory, built_dataset)
    assert hash_files(built_dataset) == hash_files(dataset_template)


@pytest.mark.parametrize(
    ("moves", "deletions"),
    [
        ([], ["../private/notes.txt"]),
        ([], ["data/../../private/notes.txt"]),
        ([], ["{private}/notes.txt"]),
        ([], ["data/link/notes.txt"]),
        ([], ["trajectories/notes.txt"]),
        ([["../private/notes.txt", "assets/notes.txt"]], []),
        ([[".c3vd-build/work/link/notes.txt", "assets/notes.txt"]], []),
        ([[".c3vd-build/work/link", "data/moved"]], ["data/moved/notes.txt"]),
        ([[".c3vd-build/work/file", "../private/notes.txt"]], []),
        ([[".c3vd-build/work/file", "data/link/notes.txt"]], []),
    ],
)
def test_journal_with_path_outside_dataset_is_rejected(built_dataset, tmp_path, moves, deletions):
    (private := tmp_path / "private").mkdir()
    (private / "notes.txt").write_text("notes")
    shutil.rmtree(built_dataset / "trajectories")
    for link in ("data/link", "trajectories", ".c3vd-build/work/link"):
        (built_dataset / link).symlink_to(private)
    (built_dataset / ".c3vd-build/work/file").touch()
    journal_path = built_dataset / ".c3vd-build/journal.json"
    journal_path.write_text(
        json.dumps({"moves": moves, "deletions": [path.format(private=private) for path in deletions]})
    )
    output = run_cli("remove", built_dataset, VAL_VIDEO, exit_code=1)
    assert str(journal_path) in output and "regex" not in output
    assert (private / "notes.txt").read_text() == "notes"


def test_journal_is_applied_through_link_to_data_directory(built_dataset, tmp_path):
    (built_dataset / "data").symlink_to((built_dataset / "data").rename(tmp_path / "other-disk"))
    command = [sys.executable, "-c", KILL_AT_RENAME_SCRIPT, "1"]
    run_subprocess("remove", built_dataset, VAL_VIDEO, command=command, exit_code=-9)
    run_cli("remove", built_dataset, VAL_VIDEO)
    assert not (tmp_path / "other-disk/val").exists()


def test_truncated_journal_is_error_until_moved(built_dataset, raw_directory, dataset_template, tmp_path):
    (journal_path := built_dataset / ".c3vd-build/journal.json").write_text('{"moves":[[".c3vd-b')
    for arguments in ([raw_directory, built_dataset], ["verify", built_dataset], [built_dataset, tmp_path / "new"]):
        assert str(journal_path) in run_cli(*arguments, exit_code=1)
    journal_path.rename(tmp_path / "journal.json")
    build_dataset(raw_directory, built_dataset)
    assert hash_files(built_dataset) == hash_files(dataset_template)


@pytest.fixture
def dataset_on_full_disk(dataset_template, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        root = shutil.copytree(dataset_template, disk / "out")
        with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
        assert shutil.disk_usage(disk).free == 0
        yield root
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("operations_before_kill", [None, 1, 5])
def test_remove_works_on_full_disk(dataset_on_full_disk, built_dataset, operations_before_kill):
    if operations_before_kill:
        command = [sys.executable, "-c", KILL_AT_RENAME_SCRIPT, str(operations_before_kill)]
        run_subprocess("remove", dataset_on_full_disk, VAL_VIDEO, command=command, exit_code=-9)
    run_cli("remove", dataset_on_full_disk, VAL_VIDEO)
    run_cli("remove", built_dataset, VAL_VIDEO)
    assert hash_files(dataset_on_full_disk) == hash_files(built_dataset)


def test_remove_deletes_nothing_if_that_frees_no_space(dataset_on_full_disk, dataset_template):
    root = dataset_on_full_disk
    shutil.copytree(root, root.with_name("linked"), copy_function=os.link)
    assert str(root) in run_cli("remove", root, VAL_VIDEO, exit_code=1)
    assert hash_files(root) == hash_files(dataset_template)
