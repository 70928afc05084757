"""Incremental builds from batches of videos never lose a video, add an unrequested one, or change a split."""

import json
import random
import shutil

import pytest

from c3vd_build.synthetic.writer import VIDEO_NAMES
from support.commands import build_dataset, run_cli, run_suggested_command
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_frame_indices, read_manifest, read_video_splits, stat_files, zip_directory

V1_VIDEO, SCREENING_VIDEO = "c0_cecum_t1_v1", "c1_full_t1_v1"


def test_second_batch_needs_no_options(create_batch, output_directory, tmp_path):
    (tmp_path / "mine.toml").write_text('min_motion = 0.1\n[evaluate]\nalign = ["median"]\nclip_mm = [1, 99]')
    options = ["--config", "colon-holdout", "--config", tmp_path / "mine.toml", "--size", "48x32", "--fov", 100]
    options += ["--fps", 15, "--step", 1, "--source-fps", 30, "--shard-rows", 3, "--layout", "frames"]
    run_cli(create_batch("c1_ascending_t1_v1"), output_directory, *options, "--workers", 1)
    run_cli(create_batch("c2_cecum_t1_v1"), output_directory, "--workers", 1)
    assert read_video_splits(output_directory) == {"c1_ascending_t1_v1": "train", "c2_cecum_t1_v1": "test"}
    assert read_manifest(output_directory)["evaluate"]["clip_mm"] == [1, 99]
    run_cli(create_batch("c1_ascending_t1_v1", "c2_cecum_t1_v1"), tmp_path / "at once", *options, "--workers", 1)
    assert hash_files(output_directory) == hash_files(tmp_path / "at once")


@pytest.mark.parametrize(
    ("first", "expected_frames"), [([], [3, 6]), (["--step", 2], [3, 5]), (["--step", 1], [3, 4, 5, 6])]
)
def test_step_follows_stride_unless_explicit(create_batch, output_directory, first, expected_frames):
    build_dataset(raw := create_batch(TRAIN_VIDEO), output_directory, "--stride", 2, *first)
    run_cli(raw, output_directory, "--stride", 3, "--overwrite", "--workers", 1)
    assert read_frame_indices(output_directory) == expected_frames
    assert read_manifest(output_directory)["settings"]["size"] == [64, 64]
    build_dataset(raw, output_directory, "--config", "default", "--stride", 3, "--overwrite")
    assert read_frame_indices(output_directory) == [3, 6]


def test_changed_splits_are_rejected_even_if_no_video_moves(create_batch, output_directory):
    build_dataset(create_batch("c1_ascending_t1_v1"), output_directory, "--config", "colon-holdout")
    before = hash_files(output_directory)
    assert "[splits] test: c2_* -> *_t3_*" in build_dataset(
        create_batch("c2_cecum_t1_v1"), output_directory, "--config", "default", exit_code=1
    )
    assert hash_files(output_directory) == before
    build_dataset(create_batch("c2_cecum_t1_v1"), output_directory, "--config", "default", "--overwrite")
    assert set(read_video_splits(output_directory).values()) == {"train"}


def test_protocol_change_is_reported_and_fisheye_view_rejects_size(create_batch, output_directory, tmp_path):
    run_cli(create_batch(TRAIN_VIDEO), output_directory, "--view", "fisheye", "--workers", 1)
    (tmp_path / "cut.toml").write_text("[evaluate]\ncrop = [1, 2, 30, 40]")
    assert "[evaluate]" in run_cli(create_batch(), output_directory, "--config", tmp_path / "cut.toml")
    assert "--size" in run_cli(create_batch(TRAIN_VIDEO), output_directory, "--size", 64, "--overwrite", exit_code=2)
    build_dataset(create_batch(TRAIN_VIDEO), output_directory, "--view", "pinhole", "--overwrite")
    assert read_manifest(output_directory)["evaluate"]["crop"] is None


@pytest.mark.parametrize(
    ("first", "other_video"),
    [
        (TRAIN_VIDEO, V1_VIDEO),
        (TRAIN_VIDEO, SCREENING_VIDEO),
        (TRAIN_VIDEO, "c1_cecum_t1_v4"),
        (TRAIN_VIDEO, "my_t1_clip"),
        (V1_VIDEO, TRAIN_VIDEO),
    ],
)
def test_other_release_or_category_requires_include(create_batch, output_directory, first, other_video):
    build_dataset(create_batch(first), output_directory)
    license_id = (output_directory / "README.md").read_text().split()[2]
    assert "--include" in build_dataset(create_batch(other_video), output_directory)
    assert (
        list(read_video_splits(output_directory)) == [first]
        and (output_directory / "README.md").read_text().split()[2] == license_id
    )

    changes_license = first == TRAIN_VIDEO and other_video in (V1_VIDEO, "my_t1_clip")
    for options in (["--dry-run"], []):
        summary = build_dataset(create_batch(other_video), output_directory, "--include", other_video, *options)
        assert ("cc-by-4.0 to cc-by-nc-sa-4.0" in summary) == changes_license
    build_dataset(create_batch(other_video.replace("t1", "t2")), output_directory)
    assert len(read_video_splits(output_directory)) == 3


def test_video_detected_as_other_release_is_skipped(full_resolution_raw, tmp_path, output_directory):
    build_dataset(
        shutil.copytree(full_resolution_raw / "v2" / VIDEO_NAMES[0], tmp_path / TRAIN_VIDEO), output_directory
    )
    for lens in ("v1", "v2"):
        shutil.copytree(full_resolution_raw / lens / VIDEO_NAMES[0], tmp_path / f"raw/{lens}_t1_clip")
    assert "v1_t1_clip" in build_dataset(tmp_path / "raw", output_directory)
    assert set(read_video_splits(output_directory)) == {TRAIN_VIDEO, "v2_t1_clip"}


def test_pending_video_is_built_after_its_zip_is_fixed(create_batch, output_directory, raw_template):
    raw = create_batch(V1_VIDEO)
    (raw / f"{SCREENING_VIDEO}.zip").write_text("truncated")
    build_dataset(raw, output_directory, exit_code=1)
    zip_directory(raw_template / TRAIN_VIDEO, raw / f"{SCREENING_VIDEO}.zip")
    build_dataset(raw, output_directory)
    assert set(read_video_splits(output_directory)) == {V1_VIDEO, SCREENING_VIDEO}


def test_remove_needs_no_raw_data_and_persists(raw_template, built_dataset, tmp_path):
    assert VAL_VIDEO in run_cli("remove", built_dataset, "*_T4_*")
    build_dataset(raw_template, tmp_path / "fresh", "--exclude", "*_t4_*")
    assert hash_files(built_dataset) == hash_files(tmp_path / "fresh")
    run_cli("remove", built_dataset, "*_T4_*")  # idempotent
    (tmp_path / "all.toml").write_text('include = ["c1_*"]')
    build_dataset(raw_template, built_dataset, "--config", tmp_path / "all.toml", "--stride", 2, "--overwrite")
    assert set(read_video_splits(built_dataset)) == {TRAIN_VIDEO, TEST_VIDEO}
    build_dataset(raw_template, built_dataset, "--include", VAL_VIDEO)
    assert "3 passed" in run_cli("verify", built_dataset)


def test_remove_rejects_unmatched_pattern_and_empty_result(built_dataset, dataset_template, tmp_path):
    assert "c9*" in run_cli("remove", built_dataset, VAL_VIDEO, "c9*", exit_code=1)
    assert str(built_dataset) in run_cli("remove", built_dataset, "*", exit_code=1)
    assert hash_files(built_dataset) == hash_files(dataset_template)
    assert "manifest.json" in run_cli("remove", tmp_path / "absent", VAL_VIDEO, exit_code=1)
    assert not (tmp_path / "absent").exists()


def test_removing_last_v1_video_changes_license(create_batch, output_directory):
    build_dataset(create_batch(TRAIN_VIDEO, "cecum_t1_a"), output_directory, "--include", "*")
    assert "cc-by-nc-sa-4.0 to cc-by-4.0" in run_cli("remove", output_directory, "cecum_t1_a")


def test_prune_with_exclude_drops_only_excluded_videos(create_batch, built_dataset):
    raw = create_batch("c2_cecum_t1_v1")
    (raw / "holiday.zip").write_text("truncated")
    assert VAL_VIDEO in build_dataset(raw, built_dataset, "--exclude", VAL_VIDEO, "--prune")
    assert set(read_video_splits(built_dataset)) == {TRAIN_VIDEO, TEST_VIDEO, "c2_cecum_t1_v1"}
    run_suggested_command(build_dataset(create_batch(), built_dataset, "--exclude", TEST_VIDEO))
    assert set(read_video_splits(built_dataset)) == {TRAIN_VIDEO, "c2_cecum_t1_v1"}


def test_prune_with_new_video_drops_others_immediately(create_batch, built_dataset):
    build_dataset(create_batch("c2_cecum_t1_v1"), built_dataset, "--prune")
    assert list(read_video_splits(built_dataset)) == ["c2_cecum_t1_v1"]


def test_hint_after_failed_overwrite_removes_only_failed_video(raw_directory, built_dataset):
    (raw_directory / VAL_VIDEO / "rgb/0004.png").write_text("corrupt")
    run_suggested_command(
        error := build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite", exit_code=1)
    )
    build_dataset(raw_directory, built_dataset, "--stride", 2, "--overwrite")
    assert set(read_video_splits(built_dataset)) == {TRAIN_VIDEO, TEST_VIDEO} and "--prune" not in error


def test_intrinsics_persist_for_videos_of_same_release(create_batch, output_directory, raw_template, tmp_path):
    (tmp_path / "mine.txt").write_text((raw_template / "camera_intrinsics.txt").read_text().replace("135.1", "135.11"))
    build_dataset(create_batch(TRAIN_VIDEO), output_directory, "--intrinsics", tmp_path / "mine.txt")
    train_shards = stat_files(output_directory, "data/train/**/*")
    build_dataset(create_batch(TRAIN_VIDEO, VAL_VIDEO), output_directory)
    assert stat_files(output_directory, "data/train/**/*") == train_shards
    build_dataset(create_batch(V1_VIDEO), output_directory, "--include", V1_VIDEO)
    lenses = {
        name: read_manifest(output_directory)["cameras"][video["camera"]]
        for name, video in read_manifest(output_directory)["videos"].items()
    }
    assert {name: lens["fisheye"]["cx"] for name, lens in lenses.items()} == {
        TRAIN_VIDEO: 135.11,
        VAL_VIDEO: 135.11,
        V1_VIDEO: 135.1,
    }


@pytest.mark.parametrize("seed", range(3))
def test_random_batches_with_omitted_options_and_removals(create_batch, output_directory, seed):
    random_generator = random.Random(seed)
    registered_videos = [
        f"c{colon}_{segment}_t{t}_v1" for colon in "12" for segment in ("cecum", "descending") for t in "134"
    ]
    options = [["--config", "colon-holdout"], ["--size", 16], ["--stride", 2]]
    run_cli(
        create_batch(registered_videos[0]),
        output_directory,
        "--workers",
        1,
        *(word for option in options for word in option),
    )
    stored_videos, removed_videos = {registered_videos[0]}, set()
    for _ in range(12):
        batch_videos = random_generator.sample(
            [*registered_videos, V1_VIDEO, SCREENING_VIDEO], random_generator.randint(0, 3)
        )
        repeated_options = [
            word for option in [*options, ["--overwrite"]] if random_generator.random() < 0.3 for word in option
        ]
        removed_video = random_generator.choice(sorted(stored_videos))
        action = random_generator.choice(
            ["build", "build", "rejected", *["remove", "exclude"] * (len(stored_videos) > 1)]
        )
        if action == "rejected":
            run_cli(create_batch(*batch_videos), output_directory, "--config", "default", exit_code=1)
        elif action == "remove":
            run_cli("remove", output_directory, removed_video)
        else:
            run_cli(
                create_batch(*batch_videos),
                output_directory,
                "--workers",
                1,
                *repeated_options,
                *["--exclude", removed_video, "--prune"] * (action != "build"),
            )
            stored_videos |= set(batch_videos).intersection(registered_videos)
        removed_videos |= {removed_video} if action in ("remove", "exclude") else set()
        stored_videos -= removed_videos
        expected = {name: "test" if name[1] == "2" else "train" if "cecum" in name else "val" for name in stored_videos}
        assert (
            read_video_splits(output_directory) == expected
            and read_manifest(output_directory)["videos"].keys() == stored_videos
        )
    assert json.loads(run_cli("verify", output_directory, "--json"))["ok"]


@pytest.mark.parametrize("seed", range(3))
def test_random_masters_derived_datasets_and_merges(create_batch, tmp_path, seed):
    """Each batch goes into a master and is deleted. Datasets are derived from the master, and merged with others."""
    random_generator = random.Random(seed)
    registered_videos = [
        f"c{colon}_{segment}_t{t}_v1" for colon in "12" for segment in ("cecum", "rectum") for t in "13"
    ]
    pending_videos = [*registered_videos, V1_VIDEO, SCREENING_VIDEO, "c1_cecum_t1_v4"]
    random_generator.shuffle(pending_videos)
    licenses = ["cc0-1.0", "cc-by-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0"]  # from weakest to strictest
    options = ["--size", 16, *random_generator.choice([[], ["--config", "colon-holdout"], ["--stride", 2]])]
    master, derived, direct, merged = (tmp_path / name for name in ("master", "derived", "direct", "merged"))
    run_cli(create_batch("c1_ascending_t1_v1"), merged, "--size", 16, "--license", "cc0-1.0", "--workers", 1)

    def read_license(dataset):
        return licenses.index((dataset / "README.md").read_text().split()[2])

    master_videos = set()
    for step in range(4):
        names = [pending_videos.pop() for _ in range(2)] + ["c1_sigmoid1_t1_v1"] * (step == 0)
        batch = create_batch(*names)
        run_cli(batch, master, "--workers", 1, *["--config", "master"] * (step == 0))
        run_cli(batch, direct, "--workers", 1, *options * (step == 0))
        shutil.rmtree(batch)
        master_videos.update(names)
        if random_generator.random() < 0.5:
            master = master.rename(tmp_path / f"master{step}")
        run_cli(master, derived, "--workers", 1, *options * (step == 0))
        assert read_video_splits(master).keys() == master_videos
        assert hash_files(derived) == hash_files(direct)

        part = tmp_path / f"part{step}"
        part_options = random_generator.choice([[], ["--config", "colon-holdout"]])
        part_video = random_generator.choice(sorted(master_videos - {V1_VIDEO, SCREENING_VIDEO, "c1_cecum_t1_v4"}))
        part_options += ["--license", random_generator.choice(licenses), "--include", part_video]
        run_cli(master, part, "--size", 16, "--workers", 1, *part_options)
        splits_before, license_before = read_video_splits(merged), read_license(merged)
        default_split = "test" if "_t3_" in part_video else "train"
        would_move = part_video not in splits_before and read_video_splits(part)[part_video] != default_split
        run_cli(part, merged, "--workers", 1, exit_code=int(would_move))
        if would_move:
            assert read_video_splits(merged) == splits_before and read_license(merged) == license_before
        else:
            assert read_video_splits(merged) == read_video_splits(part) | splits_before
            assert read_license(merged) == max(license_before, read_license(part))
