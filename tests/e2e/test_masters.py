"""A master replaces the raw data: it keeps every video, and yields the datasets that the raw data would."""

import json
import shutil

import pytest

from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO
from support.files import hash_files, read_manifest, read_video_splits

DEFORMATION_VIDEO = "c1_cecum_t1_v4"
OTHER_VIDEOS = ["c0_cecum_t1_v1", "c1_full_t1_v1", "my_t1_clip"]


def build_master(source, output_directory, *options, exit_code=0):
    return run_cli(source, output_directory, "--config", "master", "--workers", 1, *options, exit_code=exit_code)


def test_master_keeps_every_video_and_derived_dataset_selects_as_from_raw(create_batch, output_directory, tmp_path):
    master = tmp_path / "master"
    build_master(create_batch(DEFORMATION_VIDEO), master)
    run_cli(create_batch(TRAIN_VIDEO, *OTHER_VIDEOS[:2]), master, "--workers", 1)
    assert read_video_splits(master).keys() == {DEFORMATION_VIDEO, TRAIN_VIDEO, *OTHER_VIDEOS[:2]}

    build_dataset(master, output_directory)
    build_dataset(create_batch(DEFORMATION_VIDEO, TRAIN_VIDEO, *OTHER_VIDEOS[:2]), tmp_path / "direct")
    assert hash_files(output_directory) == hash_files(tmp_path / "direct")
    assert list(read_video_splits(output_directory)) == [TRAIN_VIDEO]
    assert "license: cc-by-4.0" in (output_directory / "README.md").read_text()


def test_any_dataset_takes_later_registered_videos_of_its_release(create_batch, output_directory):
    build_dataset(create_batch(DEFORMATION_VIDEO), output_directory)
    build_dataset(create_batch(TRAIN_VIDEO, *OTHER_VIDEOS), output_directory)
    assert read_video_splits(output_directory).keys() == {DEFORMATION_VIDEO, TRAIN_VIDEO}


@pytest.mark.parametrize("name", ["my_clip", "c1_rectum_t1_v1"])
def test_video_that_master_cannot_store_is_an_error_until_excluded(create_batch, raw_template, output_directory, name):
    batch = create_batch(TRAIN_VIDEO)
    # The first name matches no split, and the second video has no color.
    shutil.copytree(raw_template / TRAIN_VIDEO, batch / name, ignore=lambda *_: [] if name == "my_clip" else ["rgb"])
    assert f"--exclude {name}" in build_master(batch, output_directory, exit_code=1)
    assert list(read_video_splits(output_directory)) == [TRAIN_VIDEO]
    build_master(batch, output_directory, "--exclude", name)
    build_master(batch, output_directory)


def test_master_reports_frames_that_its_step_omits(create_batch, output_directory, tmp_path):
    assert "raw data" in build_master(create_batch(TRAIN_VIDEO), output_directory, "--step", 3)
    assert "raw data" not in build_master(create_batch(TRAIN_VIDEO), tmp_path / "complete")


def test_protocol_dataset_ignores_videos_outside_its_splits(create_batch, output_directory, tmp_path):
    config = tmp_path / "protocol.toml"
    config.write_text('[splits]\ntest = ["c0_*"]\n[evaluate]\nalign = ["median"]')
    build_master(create_batch(TRAIN_VIDEO, OTHER_VIDEOS[0]), output_directory, "--config", config)
    assert read_video_splits(output_directory) == {OTHER_VIDEOS[0]: "test"}


@pytest.mark.parametrize("options", ["--size 32", "--config wide --size 32", "--config self-supervised --stride 2"])
def test_same_options_give_same_dataset_from_master_and_raw(create_batch, output_directory, tmp_path, options):
    batch = create_batch(TRAIN_VIDEO)
    assert "frames, view fisheye" in build_master(batch, tmp_path / "master")
    summary = run_cli(tmp_path / "master", output_directory, "--workers", 1, *options.split())
    run_cli(batch, tmp_path / "direct", "--workers", 1, *options.split())
    assert hash_files(output_directory) == hash_files(tmp_path / "direct")
    settings = read_manifest(output_directory)["settings"]
    assert settings["layout"] == "triplets"
    assert "triplets, view pinhole, size {}x{}, stride {stride}".format(*settings["size"], **settings) in summary


def find_published_text(dataset_directory, text):
    return [name for name in ("README.md", "manifest.json") if text in (dataset_directory / name).read_text()]


@pytest.fixture
def private_dataset(create_batch, tmp_path):
    """A dataset whose [splits] name a stored private video, and a private video of a later batch."""
    config = tmp_path / "private.toml"
    config.write_text('[splits]\ntrain = ["c1_*"]\ntest = ["patient_smith:0-8", "patient_jones*"]')
    dataset = tmp_path / "private"
    build_dataset(create_batch(TRAIN_VIDEO, "patient_smith"), dataset, "--config", config, "--include", "*")
    return dataset


def test_split_pattern_is_published_only_with_its_video(private_dataset, create_batch, output_directory, tmp_path):
    assert find_published_text(private_dataset, "smith") and not find_published_text(private_dataset, "jones")
    run_cli(private_dataset, tmp_path / "subset", "--include", TRAIN_VIDEO)
    assert not find_published_text(tmp_path / "subset", "patient_")

    run_cli(private_dataset, output_directory)
    build_dataset(create_batch("patient_jones_2"), private_dataset)
    run_cli(private_dataset, output_directory)
    assert read_video_splits(private_dataset)["patient_jones_2"] == "test"
    assert hash_files(output_directory) == hash_files(private_dataset)

    run_cli("remove", private_dataset, "patient_*")
    assert not find_published_text(private_dataset, "patient_")
    shutil.rmtree(private_dataset / ".c3vd-build")
    build_dataset(create_batch(), private_dataset, "--config", tmp_path / "private.toml")


def test_corrupt_state_does_not_restore_removed_private_video(private_dataset, create_batch, output_directory):
    run_cli("remove", private_dataset, "patient_smith")
    state_path = private_dataset / ".c3vd-build/state.json"
    state_path.write_bytes(state_path.read_bytes()[:50])
    batch = create_batch("patient_smith")
    assert str(state_path) in build_dataset(batch, private_dataset, exit_code=1)
    run_cli(private_dataset, output_directory)

    state_path.unlink()
    build_dataset(batch, private_dataset, "--exclude", "patient_smith")
    assert list(read_video_splits(private_dataset)) == [TRAIN_VIDEO]


def test_push_rejects_earlier_manifest_with_private_pattern_until_rebuilt(private_dataset, create_batch, fake_hub):
    push_arguments = ["push-to-hub", private_dataset, REPO_ID]
    run_cli(*push_arguments)
    run_cli("remove", private_dataset, "patient_smith")
    manifest = read_manifest(private_dataset)
    manifest["split_patterns"]["test"] = ["patient_smith:0-8"]  # as release 0.3.0 left it
    (private_dataset / "manifest.json").write_text(json.dumps(manifest))
    error = run_cli(*push_arguments, "--prune", exit_code=1)
    assert "patient_smith" in error and f"EMPTY_DIRECTORY {private_dataset}" in error

    run_cli(create_batch(), private_dataset)
    run_cli(*push_arguments, "--prune")
    assert not [name for name in fake_hub.get_files() if b"patient_" in fake_hub.read_file(name)]
