"""Ownership checks and locking of a dataset directory."""

import shutil

import pytest

from c3vd_build.errors import CorruptDatasetError, DatasetBusyError, OutputConflictError
from c3vd_build.storage.directory import DatasetDirectory


def test_validate_contents_rejects_file_and_foreign_directory(tmp_path):
    (tmp_path / "notes.txt").touch()
    for root in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(OutputConflictError, match=r"notes\.txt"):
            DatasetDirectory(root).validate_contents()


def test_validate_contents_rejects_unlisted_shard(built_dataset):
    shutil.copy(next(built_dataset.glob("data/train/*/*")), built_dataset / "data/extra.parquet")
    with pytest.raises(OutputConflictError, match=r"data/extra\.parquet"):
        DatasetDirectory(built_dataset).validate_contents()


def test_validate_contents_requires_manifest_or_backup(built_dataset):
    (built_dataset / "manifest.json").unlink()
    DatasetDirectory(built_dataset).validate_contents()
    (built_dataset / ".c3vd-build/manifest.json").unlink()
    with pytest.raises(CorruptDatasetError, match=r"manifest\.json"):
        DatasetDirectory(built_dataset).validate_contents()


def test_second_lock_fails_and_hint_names_lock_file(tmp_path):
    with (
        DatasetDirectory(tmp_path).acquire_lock(),
        pytest.raises(DatasetBusyError) as raised,
        DatasetDirectory(tmp_path).acquire_lock(),
    ):
        pass
    assert str(tmp_path / ".c3vd-build" / "lock") in raised.value.hint
