"""Fixtures for every test directory. Session-scoped directories are shared between tests: never modify them."""

import hashlib
import os
import pickle
import shutil
import signal
from itertools import count

import pytest
from filelock import FileLock
from hypothesis import settings

from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.reference_geometry import SMALL_CAMERA, V1_CAMERA, V2_CAMERA

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A background job ignores SIGINT, and the commands that the Ctrl-C tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    # Every core has a pytest worker already. These processes inherit the variables before they load the libraries.
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise every subprocess recompiles the package


def pytest_xdist_auto_num_workers(config):
    return os.process_cpu_count() + 1  # the tests often wait for the disk


@pytest.fixture(scope="session", autouse=True)
def configure_environment(tmp_path_factory):
    """Keep the Hugging Face libraries offline, and use temporary caches."""
    os.environ |= {
        "HF_HOME": str(tmp_path_factory.mktemp("hf")),
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }


@pytest.fixture(scope="session", autouse=True)
def memoize_geometry_checks():
    """Run two slow, pure functions once for each input, because hundreds of tests validate the same three videos."""
    from c3vd_build.core import pose_hypotheses
    from c3vd_build.verification import geometry

    def memoize(function):
        results = {}

        def call_once(*arguments):
            key = hashlib.sha256(pickle.dumps(arguments)).digest()
            if key not in results:
                results[key] = function(*arguments)
            return results[key]

        return call_once

    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, name in ((pose_hypotheses, "find_best_alternative"), (geometry, "compute_nearest_distances")):
            monkeypatch.setattr(module, name, memoize(getattr(module, name)))
        yield


@pytest.fixture(scope="session")
def get_shared_directory(tmp_path_factory, configure_environment):
    """A function `(name, create)` that returns a directory, calling `create(path)` once across all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def get_or_create(name, create):
        directory = base_directory / name
        done_marker = base_directory / f"{name}.done"
        with FileLock(base_directory / f"{name}.lock"):
            if not done_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                create(directory)
                done_marker.touch()
        return directory

    return get_or_create


@pytest.fixture(scope="session")
def load_dataset(configure_environment):
    """`datasets.load_dataset`, imported late because the library reads the environment on import."""
    from datasets import load_dataset

    return load_dataset


@pytest.fixture(scope="session")
def demo_directory(get_shared_directory):
    """The output of `c3vd-build demo`: raw videos in raw/ and their dataset in out/."""
    return get_shared_directory("demo", lambda path: run_subprocess("demo", path / "out", "--raw", path / "raw"))


@pytest.fixture(scope="session")
def raw_template(get_shared_directory):
    """Raw TRAIN_VIDEO, VAL_VIDEO and TEST_VIDEO, of 10 frames each, rendered with SMALL_CAMERA."""
    from c3vd_build.synthetic.writer import VIDEO_NAMES, write_raw_videos

    def create(path):
        write_raw_videos(path, SMALL_CAMERA, frame_count=10)
        for synthetic_name, catalog_name in zip(VIDEO_NAMES, (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO), strict=True):
            (path / synthetic_name).rename(path / catalog_name)

    return get_shared_directory("raw-template", create)


@pytest.fixture(scope="session")
def full_resolution_raw(get_shared_directory):
    """Raw demo videos of 3 frames in v1/ and v2/, rendered with that release's camera, with no calibration file."""
    from c3vd_build.synthetic.writer import write_raw_videos

    def create(path):
        for release, camera in (("v1", V1_CAMERA), ("v2", V2_CAMERA)):
            write_raw_videos(path / release, camera, frame_count=3)
            (path / release / "camera_intrinsics.txt").unlink()

    return get_shared_directory("full-resolution-raw", create)


@pytest.fixture(scope="session")
def dataset_template(get_shared_directory, raw_template):
    """The dataset that `build_dataset` builds from `raw_template`."""
    return get_shared_directory("dataset-template", lambda path: build_dataset(raw_template, path))


@pytest.fixture(scope="session")
def frames_template(get_shared_directory, raw_template):
    """The dataset built from `raw_template` with `--layout frames`."""
    return get_shared_directory("frames-template", lambda path: build_dataset(raw_template, path, "--layout", "frames"))


@pytest.fixture(scope="session")
def long_video_dataset(get_shared_directory):
    """A frames-layout dataset of TEST_VIDEO with 40 frames, which is more than one scoring batch."""
    from c3vd_build.synthetic.writer import VIDEO_NAMES, write_raw_videos

    def create_files(path):
        write_raw_videos(path / "raw", SMALL_CAMERA.resized(135, 108), frame_count=40)
        (path / "raw" / VIDEO_NAMES[2]).rename(path / "raw" / TEST_VIDEO)
        build_dataset(path / "raw", path / "out", "--layout", "frames", "--include", TEST_VIDEO, "--size", 48)

    return get_shared_directory("long-video", create_files) / "out"


@pytest.fixture(scope="session")
def fisheye_template(get_shared_directory, raw_template):
    """The dataset built from `raw_template` with `--view fisheye`, at the raw resolution."""

    def create(path):
        run_cli(raw_template, path, "--view", "fisheye", "--workers", 1)

    return get_shared_directory("fisheye-template", create)


@pytest.fixture
def raw_directory(raw_template, tmp_path):
    """A writable copy of `raw_template`."""
    return shutil.copytree(raw_template, tmp_path / "raw")


@pytest.fixture
def output_directory(tmp_path):
    """A path for a dataset. The directory does not exist yet."""
    return tmp_path / "out"


@pytest.fixture
def built_dataset(raw_directory, output_directory, dataset_template):
    """A writable copy of `dataset_template` at `output_directory`, up to date with `raw_directory`."""
    return shutil.copytree(dataset_template, output_directory)


@pytest.fixture
def create_batch(raw_template, tmp_path):
    """A function that returns a new raw directory, with a link to one video's files under each of the given names."""
    batch_indices = count()

    def create(*names):
        directory = tmp_path / f"batch{next(batch_indices)}"
        directory.mkdir()
        shutil.copy(raw_template / "camera_intrinsics.txt", directory)
        for name in names:
            (directory / name).symlink_to(raw_template / TRAIN_VIDEO)
        return directory

    return create
