"""The errors of `remove_videos`, and removal from a corrupt dataset."""

import shutil

import pytest

from c3vd_build.errors import NotFoundError, OutputConflictError
from c3vd_build.pipeline.remove import remove_videos
from support.commands import run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files


@pytest.mark.parametrize(("pattern", "error_type"), [("c9*", NotFoundError), ("c?_*", OutputConflictError)])
def test_remove_rejects_pattern_matching_no_video_or_all(built_dataset, dataset_template, pattern, error_type):
    with pytest.raises(error_type) as exception_info:
        remove_videos(built_dataset, [pattern])
    assert pattern in exception_info.value.message
    assert hash_files(built_dataset) == hash_files(dataset_template)


@pytest.mark.parametrize("corrupt_video", [TRAIN_VIDEO, TEST_VIDEO])
def test_truncated_shard_does_not_block_removal_of_other_video(
    built_dataset, dataset_template, tmp_path, corrupt_video
):
    path = next(built_dataset.glob(f"data/*/{corrupt_video}/*"))
    content = path.read_bytes()
    path.write_bytes(content[:1000])
    assert corrupt_video in run_cli("remove", built_dataset, VAL_VIDEO)
    assert path.read_bytes() == content[:1000]

    path.write_bytes(content)
    run_cli("verify", built_dataset)
    run_cli("remove", shutil.copytree(dataset_template, tmp_path / "intact"), VAL_VIDEO)
    assert hash_files(built_dataset, "data/**/*") == hash_files(tmp_path / "intact", "data/**/*")
