"""The checks, commits and report of a push, with the real huggingface_hub against a loopback Hub."""

import shutil

import pytest

import c3vd_build
from c3vd_build.errors import CorruptDatasetError
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli
from support.constants import PROJECT_ROOT, TEST_VIDEO, VAL_VIDEO
from support.files import flip_bit, hash_files
from support.hub_push import assert_every_commit_complete, assert_pushed_in_one_commit, run_push


@pytest.mark.parametrize("fake_hub", [False, True], ids=["lfs", "xet"], indirect=True)
def test_push_commits_manifest_files_once_to_private_repo(fake_hub, built_dataset, dataset_template):
    (built_dataset / "notes.txt").write_text("private")
    run_push(fake_hub, built_dataset, "--dry-run")
    assert fake_hub.is_private is None
    assert "private" in run_push(fake_hub, built_dataset).replace(str(built_dataset), "")
    run_push(fake_hub, built_dataset)  # must add no commit
    assert fake_hub.is_private
    assert_pushed_in_one_commit(fake_hub, dataset_template)
    assert f'source = "{REPO_ID}"' in fake_hub.read_file("README.md").decode()
    assert fake_hub.read_file("manifest.json") == (built_dataset / "manifest.json").read_bytes()
    has_lfs_objects = bool(fake_hub.uploaded_oids)
    has_xet_objects = any(path.is_file() for path in fake_hub.cas_directory.rglob("*"))
    assert (has_lfs_objects, has_xet_objects) == (not fake_hub.use_xet, fake_hub.use_xet)


def test_function_has_command_defaults_and_returns_report(fake_hub, built_dataset, monkeypatch):
    monkeypatch.setenv("HOME", str(built_dataset.parent))
    progress_calls = []
    report = c3vd_build.push(
        f"~/{built_dataset.name}", REPO_ID, upload_progress=lambda *counts: progress_calls.append(counts)
    )
    assert {file.path for file in report.to_send} == set(hash_files(built_dataset)) == set(fake_hub.get_files("main"))
    assert fake_hub.is_private and report.is_private and report.is_new_repo and not report.was_up_to_date
    assert report.url == f"{fake_hub.url}/datasets/{REPO_ID}"
    assert progress_calls[-1] == (sum(entry["size"] for entry in fake_hub.get_files().values()),) * 2
    second_report = c3vd_build.push(built_dataset, REPO_ID, public=True)
    assert second_report.was_up_to_date and second_report.is_private and not second_report.is_new_repo
    assert "public=True" in second_report.notes[0]


def test_push_creates_public_repo_and_branch(fake_hub, built_dataset):
    run_push(fake_hub, built_dataset, "--public", "--revision", "next")
    assert fake_hub.is_private is False and not fake_hub.get_files("main") and "README.md" in fake_hub.get_files("next")


def test_private_push_near_free_quota_gets_a_note(fake_hub, built_dataset, monkeypatch):
    assert c3vd_build.push(built_dataset, REPO_ID, dry_run=True).notes == []
    monkeypatch.setattr("c3vd_build.hub.push._FREE_PRIVATE_QUOTA_BYTES", 1e5)
    (note,) = c3vd_build.push(built_dataset, REPO_ID, dry_run=True).notes
    assert "100" in note
    assert c3vd_build.push(built_dataset, REPO_ID, dry_run=True, public=True).notes == []


def test_push_rejects_corrupt_dataset(fake_hub, built_dataset):
    flip_bit(next(built_dataset.glob("data/test/*/*")))
    with pytest.raises(CorruptDatasetError, match=TEST_VIDEO):
        c3vd_build.push(built_dataset, REPO_ID)
    assert fake_hub.is_private is None


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_invalid_license_fails_before_upload_and_is_fixable_without_raw_data(
    fake_hub, raw_directory, built_dataset, tmp_path, options
):
    build_dataset(raw_directory, built_dataset, "--license", "cc-by-40")
    output = run_push(fake_hub, built_dataset, *options, exit_code=1)
    assert '"license" must be one of' in output and f"c3vd-build EMPTY_DIRECTORY {built_dataset} --license ID" in output
    assert fake_hub.is_private is None and not fake_hub.uploaded_oids
    (tmp_path / "empty").mkdir()
    run_cli(tmp_path / "empty", built_dataset, "--license", "other")
    run_push(fake_hub, built_dataset, *options)
    assert "license: other" in (built_dataset / "README.md").read_text()


def test_format_1_dataset_is_pushed_and_extended(fake_hub, raw_template, output_directory):
    shutil.copytree(PROJECT_ROOT / "tests/data/formats/1", output_directory)
    run_push(fake_hub, output_directory)
    build_dataset(raw_template, output_directory, "--size", 24, "--fov", 110, "--include", "*")
    run_push(fake_hub, output_directory)
    assert fake_hub.read_file("manifest.json") == (output_directory / "manifest.json").read_bytes()
    assert_every_commit_complete(fake_hub)


def test_loader_fetches_only_its_videos_from_pinned_revision(fake_hub, raw_directory, built_dataset):
    run_push(fake_hub, built_dataset)
    pinned_commit = fake_hub.refs["main"]
    build_dataset(raw_directory, built_dataset, "--stride", 4, "--overwrite")
    run_push(fake_hub, built_dataset, "--overwrite")
    fake_hub.downloaded_paths.clear()
    for revision, frame_count in ((pinned_commit, 10), ("main", 3)):
        assert len(c3vd_build.FrameDataset(REPO_ID, None, videos=VAL_VIDEO, revision=revision)[:]) == frame_count
    assert {path for path in fake_hub.downloaded_paths if VAL_VIDEO not in path} == {"manifest.json"}
