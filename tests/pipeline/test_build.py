"""`build`: its errors, and its validation of the source and output directories."""

import errno
import json
import os
import pickle
import shutil

import pytest
from filelock import FileLock

from c3vd_build import BuildFailed, build
from c3vd_build.errors import NotFoundError, OutputConflictError, ResourceError
from c3vd_build.sources.filesystems.dataverse import DOI
from fakes.archive import FakeArchive
from fakes.hub import REPO_ID
from support.commands import build_dataset
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, hash_files, read_manifest, stat_files, zip_directory


def assert_failure_survives_pickling(source, output_directory, **options):
    """Build `source`, in which only TRAIN_VIDEO is invalid, and compare the error with its unpickled copy."""
    with pytest.raises(BuildFailed) as exception_info:
        build(source, output_directory, size=32, workers=1, **options)
    error = exception_info.value
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is BuildFailed
    assert str(restored) == str(error)
    assert restored.report.faults == error.report.faults
    assert restored.report.manifest == error.report.manifest
    assert restored.report.changes == error.report.changes
    assert sorted(restored.report.built) == sorted([VAL_VIDEO, TEST_VIDEO])
    assert list(restored.report.plan.failures) == [TRAIN_VIDEO]


@pytest.mark.parametrize("source_type", ["directories", "zips", "archive"])
def test_build_failed_from_raw_source_survives_pickling(raw_directory, output_directory, source_type):
    (raw_directory / TRAIN_VIDEO / "rgb/0004.png").write_text("corrupt")
    if source_type != "directories":
        for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
            zip_directory(raw_directory / name, raw_directory / f"{name}.zip")
            shutil.rmtree(raw_directory / name)
    if source_type == "archive":
        with FakeArchive(raw_directory) as archive:
            assert_failure_survives_pickling(DOI, output_directory, server=archive.url)
    else:
        assert_failure_survives_pickling(raw_directory, output_directory)


def test_build_failed_from_dataset_source_survives_pickling(built_dataset, tmp_path):
    flip_bit(next(built_dataset.glob("data/train/*/*.parquet")))
    assert_failure_survives_pickling(built_dataset, tmp_path / "derived")


def test_build_failed_from_hub_source_survives_pickling(built_dataset, tmp_path, fake_hub):
    flip_bit(next(built_dataset.glob("data/train/*/*.parquet")))
    fake_hub.commit_dataset(built_dataset)
    assert_failure_survives_pickling(f"hf://datasets/{REPO_ID}", tmp_path / "derived")


def test_skip_bad_hint_uses_callers_option_style(raw_directory, output_directory):
    (raw_directory / TRAIN_VIDEO / "rgb/0004.png").write_text("corrupt")
    assert "--skip-bad" in build_dataset(raw_directory, output_directory, exit_code=1)
    with pytest.raises(BuildFailed, match="skip_bad=True"):
        build(raw_directory, output_directory, workers=1)


def test_build_rejects_output_inside_source(raw_directory):
    with pytest.raises(OutputConflictError) as exception_info:
        build(raw_directory, raw_directory / "out")
    assert str(raw_directory / "out") in exception_info.value.message
    assert not (raw_directory / "out").exists()


def test_build_rejects_source_without_videos(tmp_path, output_directory):
    (tmp_path / "empty").mkdir()
    with pytest.raises(NotFoundError, match="empty"):
        build(tmp_path / "empty", output_directory)


def test_insufficient_disk_space_raises_and_dry_run_reports_it(raw_template, output_directory, monkeypatch):
    monkeypatch.setattr("c3vd_build.storage.directory.DatasetDirectory.get_free_bytes", lambda *_, **__: 0)
    with pytest.raises(ResourceError, match="include=") as exception_info:
        build(raw_template, output_directory, size=64, workers=1)
    assert build(raw_template, output_directory, size=64, dry_run=True).lack_of_room == str(exception_info.value)


@pytest.mark.parametrize("name", ["notes.txt", "README.md", "manifest.json", "data/train/user.parquet"])
def test_build_rejects_output_directory_with_unrelated_files(raw_template, output_directory, name):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("{}")
    output = build_dataset(raw_template, output_directory, "--overwrite", "--prune", exit_code=1)
    assert name.partition("/")[0] in output
    assert list(stat_files(output_directory)) == [output_directory / name]


def test_build_rejects_manifest_with_external_path_or_newer_format(raw_directory, built_dataset):
    manifest_path = built_dataset / "manifest.json"
    original_text = manifest_path.read_text()
    raw_hashes = hash_files(raw_directory)
    manifest_path.write_text(original_text.replace(f"trajectories/{VAL_VIDEO}.txt", "trajectories/../../raw/x"))
    output = build_dataset(raw_directory, built_dataset, "--prune", "--exclude", VAL_VIDEO, exit_code=1)
    assert "manifest.json" in output
    assert hash_files(raw_directory) == raw_hashes

    manifest_path.write_text(json.dumps(json.loads(original_text) | {"format_version": 99}))
    assert "upgrade" in build_dataset(raw_directory, built_dataset, exit_code=1).lower()


def test_locked_dataset_error_names_lock_file(raw_directory, built_dataset):
    lock_path = built_dataset / ".c3vd-build/lock"
    with FileLock(lock_path):
        assert str(lock_path) in build_dataset(raw_directory, built_dataset, exit_code=1)


@pytest.mark.parametrize(("name", "exit_code"), [("private", 0), (TRAIN_VIDEO, 1), (f"{TRAIN_VIDEO}/depth", 1)])
def test_unreadable_directory_does_not_affect_other_videos(
    raw_directory, output_directory, monkeypatch, name, exit_code
):
    unreadable_directory = raw_directory / name
    original_scandir = os.scandir

    def scan_directory(path):  # chmod would have no effect for root
        if str(path) == str(unreadable_directory):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    unreadable_directory.mkdir(exist_ok=True)
    monkeypatch.setattr(os, "scandir", scan_directory)
    assert str(unreadable_directory) in build_dataset(raw_directory, output_directory, exit_code=exit_code)
    expected = {VAL_VIDEO, TEST_VIDEO} if exit_code else {TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO}
    assert set(read_manifest(output_directory)["videos"]) == expected
