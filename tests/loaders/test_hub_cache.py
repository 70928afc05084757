"""Loading from the fake Hub."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, utils

from c3vd_build import BadSettings, C3VDError, FrameDataset, TripletDataset, evaluate
from c3vd_build.errors import CorruptDatasetError, NotFoundError, RemoteError
from c3vd_build.loaders.hub_cache import parse_hub_location
from c3vd_build.storage.manifest import MANIFEST_FILE
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import PROJECT_ROOT, TRAIN_VIDEO, VAL_VIDEO, requires_linux

HUB_URL = f"hf://datasets/{REPO_ID}"

POOL_SCRIPT = """
import multiprocessing, sys, c3vd_build
dataset = c3vd_build.FrameDataset(sys.argv[1])
with multiprocessing.get_context("fork").Pool(4) as pool:
    print([int(item["rgb"].sum()) for item in pool.map(dataset.__getitem__, range(len(dataset)), 1)])
"""

XET_POOL_SCRIPT = """
import multiprocessing, sys, c3vd_build
dataset = c3vd_build.FrameDataset(sys.argv[1])
items = [dataset[0]]  # starts Xet's threads, which a fork does not copy
with multiprocessing.get_context("fork").Pool(1) as pool:  # the fake Xet store allows one process at a time
    items += pool.map(dataset.__getitem__, range(1, len(dataset)))
print([int(item["rgb"].sum()) for item in items])
"""

READ_ONLY_SCRIPT = """
import sys, c3vd_build, c3vd_build.errors
list(c3vd_build.FrameDataset(sys.argv[1], "val"))
try:
    c3vd_build.FrameDataset(sys.argv[1], "test")
except c3vd_build.errors.ResourceError as error:
    print(error)
"""

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")


def list_downloaded_shards(fake_hub):
    return sorted(path for path in fake_hub.downloaded_paths if path.endswith(".parquet"))


def compute_rgb_sums(root):
    return [int(item["rgb"].sum()) for item in FrameDataset(root)]


@pytest.fixture
def enable_offline_mode(fake_hub, monkeypatch):
    def set_offline():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        utils.close_session()

    return set_offline


@pytest.fixture(scope="session")
def sharded_template(get_shared_directory, raw_template):
    """A dataset in the frames layout, with three shards per video."""
    return get_shared_directory(
        "sharded", lambda path: build_dataset(raw_template, path, "--layout", "frames", "--shard-rows", 4)
    )


def test_shards_are_downloaded_on_first_read_or_by_fetch(fake_hub, sharded_template, enable_offline_mode, capsys):
    fake_hub.commit_dataset(sharded_template)
    dataset = FrameDataset(REPO_ID, "val")
    assert len(dataset) == 10 and list_downloaded_shards(fake_hub) == []
    np.testing.assert_equal(dataset[9], FrameDataset(sharded_template, "val")[9])
    assert list_downloaded_shards(fake_hub) == [f"data/val/{VAL_VIDEO}/shard-00002.parquet"]
    dataset.fetch()
    assert len(list_downloaded_shards(fake_hub)) == 3 and "val: 100%" in capsys.readouterr().err
    enable_offline_mode()
    np.testing.assert_equal(list(FrameDataset(REPO_ID, "val")), list(FrameDataset(sharded_template, "val")))
    assert [path for path in fake_hub.downloaded_paths if "mesh" in path] == [f"meshes/{VAL_VIDEO}.obj.gz"]
    assert FrameDataset(REPO_ID, "val").mesh(VAL_VIDEO).observed.any()
    with pytest.raises(RemoteError, match="trajectories/"):
        FrameDataset(REPO_ID, "test")


@requires_fork
def test_workers_download_each_shard_once(fake_hub, sharded_template, tmp_path):
    fake_hub.commit_dataset(sharded_template)
    requests = []
    fake_hub.error_injectors.append(lambda method, path: requests.append((method, path)))
    environment = fake_hub.get_environment()
    output = run_subprocess("-c", POOL_SCRIPT, REPO_ID, command=[sys.executable], env=environment, cwd=tmp_path)
    assert str(compute_rgb_sums(sharded_template)) in output
    assert sum(method == "GET" and path.endswith(".parquet") for method, path in requests) == 3


@requires_fork
@pytest.mark.parametrize("fake_hub", [True], ids=["xet"], indirect=True)
def test_forked_worker_downloads_over_xet_after_its_parent(fake_hub, sharded_template, tmp_path):
    environment = fake_hub.get_environment()
    run_subprocess("push-to-hub", shutil.copytree(sharded_template, tmp_path / "out"), REPO_ID, env=environment)
    output = run_subprocess("-c", XET_POOL_SCRIPT, REPO_ID, command=[sys.executable], env=environment, cwd=tmp_path)
    assert str(compute_rgb_sums(sharded_template)) in output
    shard_paths = list_downloaded_shards(fake_hub)
    assert len(shard_paths) == 3 and all("xetHash" in fake_hub.get_files()[path] for path in shard_paths)


def test_unchanged_split_loads_offline_after_new_commit(fake_hub, dataset_template, enable_offline_mode):
    fake_hub.commit_dataset(dataset_template)
    FrameDataset(REPO_ID).fetch()
    fake_hub.commit_files({"README.md": b"Reworded"})
    FrameDataset(REPO_ID, "val")
    enable_offline_mode()
    np.testing.assert_equal(list(TripletDataset(REPO_ID, revision="main")), list(TripletDataset(dataset_template)))


def test_changed_split_uses_latest_commit_online_and_cached_commit_offline(
    fake_hub, dataset_template, frames_template, enable_offline_mode
):
    fake_hub.commit_dataset(dataset_template)
    FrameDataset(REPO_ID, None).fetch()
    first_commit = fake_hub.refs["main"]
    fake_hub.commit_dataset(frames_template)
    fake_hub.downloaded_paths.clear()
    np.testing.assert_equal(FrameDataset(REPO_ID, "val")[5], FrameDataset(dataset_template, "val")[5])
    assert list_downloaded_shards(fake_hub) == [f"data/val/{VAL_VIDEO}/shard-00000.parquet"]
    enable_offline_mode()
    with pytest.warns(UserWarning, match=first_commit):
        np.testing.assert_equal(list(FrameDataset(REPO_ID)), list(FrameDataset(dataset_template)))


@pytest.mark.parametrize("root", sorted((PROJECT_ROOT / "tests/data/formats").iterdir()), ids=lambda root: root.name)
def test_every_format_version_loads_from_hub(fake_hub, root):
    fake_hub.commit_dataset(root)
    np.testing.assert_equal(list(FrameDataset(REPO_ID)), list(FrameDataset(root)))


def test_errors_name_the_missing_file_revision_or_repository(fake_hub, dataset_template):
    fake_hub.commit_dataset(dataset_template)
    shard_path = f"data/train/{TRAIN_VIDEO}/shard-00000.parquet"
    del fake_hub.get_files()[shard_path]
    with pytest.raises(CorruptDatasetError, match=shard_path):
        FrameDataset(REPO_ID)[3]
    with pytest.raises(NotFoundError, match="'v9'"):
        FrameDataset(REPO_ID, revision="v9")
    with pytest.raises(NotFoundError, match="someone/else"):
        FrameDataset("someone/else")


def test_mistyped_path_in_local_directory_is_not_sent_to_hub(fake_hub, tmp_path, monkeypatch):
    requests = []
    fake_hub.error_injectors.append(lambda method, path: requests.append((method, path)))
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(C3VDError, match=f"data.missing.*{MANIFEST_FILE}"):
        FrameDataset("data/missing")
    assert requests == []


def test_revision_with_local_path_error_names_keyword_or_option(fake_hub, dataset_template, tmp_path):
    with pytest.raises(BadSettings, match="revision='v1'"):
        FrameDataset(dataset_template, revision="v1")
    assert "--revision v1" in run_cli("evaluate", dataset_template, tmp_path, "--revision", "v1", exit_code=2)


def move_cached_branch(fake_hub, revision="main"):
    """Commit a new card and download only that file, which is the first request of `load_dataset`."""
    fake_hub.commit_files({"README.md": f"Card {len(fake_hub.trees)}".encode()})
    fake_hub.refs[revision] = fake_hub.refs["main"]
    hf_hub_download(REPO_ID, "README.md", repo_type="dataset", revision=revision)


def test_fetched_dataset_opens_offline_after_cached_branch_moved(fake_hub, dataset_template, enable_offline_mode):
    fake_hub.commit_dataset(dataset_template)
    FrameDataset(REPO_ID, None).fetch()
    first_commit = fake_hub.refs["main"]
    move_cached_branch(fake_hub)
    enable_offline_mode()
    for location in (REPO_ID, f"{HUB_URL}@main"):
        with pytest.warns(UserWarning, match=first_commit):
            np.testing.assert_equal(list(FrameDataset(location)), list(FrameDataset(dataset_template)))
    assert json.loads(run_cli("info", HUB_URL, "--json"))["commit"] == first_commit
    assert first_commit in json.dumps(evaluate(HUB_URL, lambda rgb: np.full((64, 64), 0.02)))


def test_offline_fallback_never_uses_commit_of_another_revision(
    fake_hub, dataset_template, frames_template, enable_offline_mode
):
    commits = {}
    for revision, root in (("main", dataset_template), ("trial", frames_template)):
        fake_hub.commit_dataset(root)
        commits[revision] = fake_hub.refs[revision] = fake_hub.refs["main"]
        FrameDataset(REPO_ID, revision=revision).fetch()
    for revision in ("main", "trial", "other"):
        move_cached_branch(fake_hub, revision)
    enable_offline_mode()
    for revision, commit in commits.items():
        with pytest.warns(UserWarning, match=commit):
            FrameDataset(REPO_ID, revision=revision)
    for revision in ("other", fake_hub.refs["main"]):
        with pytest.raises(RemoteError):
            FrameDataset(REPO_ID, revision=revision)


@pytest.mark.parametrize(
    ("suffix", "revision", "expected_revision"),
    [
        ("", None, None),
        ("/", "v1", "v1"),
        ("@v1/", "v1", "v1"),
        ("@refs/pr/3", None, "refs/pr/3"),
        ("@try%2Fframes", None, "try/frames"),
    ],
)
def test_hub_url_is_parsed(suffix, revision, expected_revision):
    assert parse_hub_location(HUB_URL + suffix, revision) == (REPO_ID, expected_revision)


@pytest.mark.parametrize(
    "url", [f"hf://{REPO_ID}", f"{HUB_URL}/data", f"{HUB_URL}@v1/data", f"{HUB_URL}@v2", f"{HUB_URL}@", "hf:/datasets"]
)
def test_invalid_or_conflicting_hub_url_is_rejected(fake_hub, url):
    with pytest.raises(BadSettings, match=re.escape(url)):
        FrameDataset(url, revision="v1")


@requires_linux
def test_read_only_cache_serves_cached_files_and_names_itself_for_others(fake_hub, dataset_template, tmp_path):
    fake_hub.commit_dataset(dataset_template)
    FrameDataset(REPO_ID, "val").fetch()
    for path in Path(constants.HF_HUB_CACHE).glob("**"):
        path.chmod(0o555)
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    output = run_subprocess(
        "-c", READ_ONLY_SCRIPT, REPO_ID, command=[*prefix, sys.executable], env=fake_hub.get_environment(), cwd=tmp_path
    )
    assert constants.HF_HUB_CACHE in output and "HF_HUB_CACHE" in output
