"""From `export`, through a simulated run of EndoGSLAM or 3D Gaussian splatting, to `evaluate` and `compare`."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO
from support.files import read_raw_poses, write_raw_poses
from support.predictions import run_evaluate, run_failing_evaluate
from support.renders import save_image, simulate_endogslam, simulate_gaussian_splatting

SYSTEMS = {"endogslam": (simulate_endogslam, "7::8"), "3dgs": (simulate_gaussian_splatting, "0::8")}


@pytest.fixture(scope="module")
def scenes_directory(long_video_dataset, tmp_path_factory):
    """The scenes of `long_video_dataset`, in a directory for each format."""
    directory = tmp_path_factory.mktemp("scenes")
    for format_name in SYSTEMS:
        run_cli("export", long_video_dataset, directory / format_name, "--format", format_name)
    return directory


@pytest.fixture(scope="module")
def irregular_dataset(long_video_dataset, tmp_path_factory):
    """A wide view in triplets, with a test split from frame 3, no depth for frame 6, and a discontinuity at 22."""
    directory = tmp_path_factory.mktemp("irregular")
    raw = shutil.copytree(long_video_dataset.parent / "raw", directory / "raw", ignore=shutil.ignore_patterns("demo*"))
    poses = read_raw_poses(raw / TEST_VIDEO)
    poses[22:, 0, 3] += 467
    write_raw_poses(raw / TEST_VIDEO, poses)
    next((raw / TEST_VIDEO / "depth").glob("0006*")).unlink()
    (directory / "splits.toml").write_text(f'[splits]\ntest = ["{TEST_VIDEO}:3-39"]')
    options = ["--config", directory / "splits.toml", "--include", TEST_VIDEO, "--skip-bad", "--fov", 120]
    build_dataset(raw, directory / "out", *options, "--size", 48)
    return directory / "out"


@pytest.fixture(scope="module")
def range_split_dataset(long_video_dataset, tmp_path_factory):
    """A dataset whose test split holds out as many frames as the whole video does, under 0::8 and 7::8."""
    directory = tmp_path_factory.mktemp("range_split")
    (directory / "splits.toml").write_text(f'[splits]\ntrain = ["{TEST_VIDEO}:0-1"]\ntest = ["{TEST_VIDEO}:2-27"]')
    build_dataset(long_video_dataset, directory / "out", "--config", directory / "splits.toml", "--size", 48)
    return directory / "out"


@pytest.mark.parametrize("format_name", SYSTEMS)
def test_runs_are_scored_as_written_and_compared(long_video_dataset, scenes_directory, tmp_path, format_name):
    simulate_run, held_out = SYSTEMS[format_name]
    for method, sigma in (("baseline", 4), ("ours", 2)):
        psnrs = simulate_run(scenes_directory / format_name / TEST_VIDEO, tmp_path / method / TEST_VIDEO, sigma)
        result = run_evaluate(
            long_video_dataset, tmp_path / method, "--held-out", held_out, "--csv", tmp_path / "a.csv"
        )
        (tmp_path / f"{method}.json").write_text(json.dumps(result))

    scores = result["image"]["over_frames"]
    assert (scores["psnr"], scores["frames"], scores["ms_ssim"]) == (pytest.approx(np.mean(psnrs)), 5, None)
    assert f"held-out:{held_out}" in result["signatures"]["image"] and "step" not in result["signatures"]["image"]
    assert result["warnings"] == [] and "surface" not in result
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert {int(row["frame_idx"]) for row in rows if row["psnr"]} == set(range(int(held_out[0]), 40, 8))
    if format_name == "endogslam":
        assert result["depth"]["none"]["over_frames"]["abs_rel"] == pytest.approx(0.1, abs=2e-3)
        pose = result["pose"]["over_videos"]
        assert (pose["tracked"], pose["scale"], pose["ate_mm"]) == pytest.approx((1, 0.8, 0), abs=1e-3)
        assert f"held-out:{held_out}" in result["signatures"]["pose"]

    table = run_cli("compare", tmp_path / "baseline.json", tmp_path / "ours.json", "--format", "markdown")
    assert "psnr" in table and f"{np.mean(psnrs):.2f}"[:4] in table


@pytest.mark.parametrize("format_name", SYSTEMS)
def test_positions_match_exported_scenes(irregular_dataset, tmp_path, format_name):
    simulate_run, held_out = SYSTEMS[format_name]
    run_cli("export", irregular_dataset, tmp_path / "scenes", "--format", format_name, "--split", "test")
    scene_names = [TEST_VIDEO, f"{TEST_VIDEO}_from_22"]
    psnrs = [psnr for name in scene_names for psnr in simulate_run(tmp_path / "scenes" / name, tmp_path / "run" / name)]

    result = run_evaluate(irregular_dataset, tmp_path / "run", "--held-out", held_out)
    assert result["image"]["over_frames"]["frames"] == len(psnrs)
    if format_name == "endogslam":
        assert result["depth"]["none"]["over_frames"]["abs_rel"] == pytest.approx(0.1, abs=2e-3)
        pose = result["pose"]["over_videos"]
        assert (pose["tracked"], pose["ate_mm"]) == pytest.approx((1, 0), abs=1e-3)
    else:
        assert result["image"]["over_frames"]["psnr"] == pytest.approx(np.mean(psnrs))

    assert f"--held-out {held_out}" in run_failing_evaluate(irregular_dataset, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / scene_names[1])
    assert scene_names[1] in run_failing_evaluate(irregular_dataset, tmp_path / "run", "--held-out", held_out)


@pytest.mark.parametrize(("format_name", "wrong_held_out"), [("endogslam", "0::8"), ("3dgs", "7::8")])
def test_error_names_held_out_of_system(long_video_dataset, scenes_directory, tmp_path, format_name, wrong_held_out):
    simulate_run, held_out = SYSTEMS[format_name]
    simulate_run(scenes_directory / format_name / TEST_VIDEO, tmp_path / TEST_VIDEO)
    for options in ([], ["--held-out", wrong_held_out]):
        assert f"--held-out {held_out}." in run_failing_evaluate(long_video_dataset, tmp_path, *options)


def test_no_depth_export_has_same_positions(irregular_dataset, tmp_path):
    run_cli("export", irregular_dataset, tmp_path / "scenes", "--format", "3dgs", "--split", "test", "--no-depth")
    psnrs = []
    for scene_directory in (tmp_path / "scenes").iterdir():
        psnrs += simulate_gaussian_splatting(scene_directory, tmp_path / "run" / scene_directory.name)
    result = run_evaluate(irregular_dataset, tmp_path / "run", "--held-out", "0::8")
    assert result["image"]["over_frames"]["psnr"] == pytest.approx(np.mean(psnrs))


@pytest.mark.parametrize(
    ("format_name", "removed_names"),
    [
        ("endogslam", []),
        ("endogslam", ["depth", "est_w2c.txt"]),
        ("endogslam", ["color", "est_w2c.txt"]),
        ("endogslam", ["color", "depth"]),
        ("3dgs", []),
        ("3dgs", ["gt"]),
    ],
)
def test_scene_of_other_splits_is_refused(range_split_dataset, tmp_path, format_name, removed_names):
    simulate_run, held_out = SYSTEMS[format_name]
    for name, export_options in (("all", []), ("test", ["--split", "test"])):
        run_cli("export", range_split_dataset, tmp_path / "scenes" / name, "--format", format_name, *export_options)
        psnrs = simulate_run(tmp_path / "scenes" / name / TEST_VIDEO, tmp_path / name / TEST_VIDEO)
        for removed_name in removed_names:
            for path in list((tmp_path / name).rglob(removed_name)):
                path.rename(tmp_path / f"{name}_{path.parent.parent.name}_{removed_name}")

        wrong_options = ["--split", "train", "--split", "test"] if export_options else []
        output = run_failing_evaluate(range_split_dataset, tmp_path / name, "--held-out", held_out, *wrong_options)
        suggested_options = re.search(r"select its frames with (.*?)\. ", output)[1].split()
        result = run_evaluate(range_split_dataset, tmp_path / name, "--held-out", held_out, *suggested_options)
        if "color" not in removed_names:
            assert result["image"]["over_frames"]["psnr"] == pytest.approx(np.mean(psnrs))


def test_scene_of_other_frame_range_is_refused(long_video_dataset, tmp_path):
    options = ["--include", f"{TEST_VIDEO}:2-39"]
    run_cli("export", long_video_dataset, tmp_path / "scenes", "--format", "3dgs", *options)
    simulate_gaussian_splatting(tmp_path / "scenes" / TEST_VIDEO, tmp_path / "run" / TEST_VIDEO)
    arguments = [long_video_dataset, tmp_path / "run", "--held-out", "0::8"]
    assert "Pass the --split and --include" in run_failing_evaluate(*arguments)
    shutil.rmtree(tmp_path / "run" / TEST_VIDEO / "test/ours_30000/gt")
    assert "Pass the --split and --include" in run_failing_evaluate(*arguments)
    run_evaluate(*arguments, *options)


@pytest.mark.parametrize("covers_line", ["", 'covers = "view"'])
def test_protocol_crops_rendered_depth(long_video_dataset, scenes_directory, tmp_path, covers_line):
    simulate_endogslam(scenes_directory / "endogslam" / TEST_VIDEO, tmp_path / "run" / TEST_VIDEO)
    (tmp_path / "crop.toml").write_text(f"[evaluate]\ncrop = [2, 2, 41, 41]\n{covers_line}")
    arguments = [long_video_dataset, tmp_path / "run", "--held-out", "7::8", "--protocol", tmp_path / "crop.toml"]
    assert run_evaluate(*arguments)["depth"]["median"]["over_frames"]["abs_rel"] < 1e-3

    for path in (tmp_path / "run").rglob("*.tiff"):
        save_image(path, np.ones((24, 24), np.uint16))
    assert "desired_image_width" in run_failing_evaluate(*arguments)


@pytest.mark.parametrize("format_name", SYSTEMS)
def test_videos_that_export_skips_are_left_out(long_video_dataset, tmp_path, format_name):
    raw = tmp_path / "raw"
    source = long_video_dataset.parent / "raw"
    shutil.copytree(source, raw, ignore=lambda _, names: [name for name in names if (source / name).is_dir()])
    omitted_patterns = {TEST_VIDEO: [], "c1_cecum_t3_v1": ["pose*"], "c1_cecum_t3_v2": ["depth"]}
    for name, patterns in omitted_patterns.items():
        shutil.copytree(source / TEST_VIDEO, raw / name, ignore=shutil.ignore_patterns("00[123]*", "*.obj", *patterns))
        if "pose*" not in patterns:
            write_raw_poses(raw / name, read_raw_poses(raw / name)[:10])
    build_dataset(raw, tmp_path / "out", "--layout", "frames", "--size", 48, "--skip-bad")
    run_cli("export", tmp_path / "out", tmp_path / "scenes", "--format", format_name)
    simulate_run, held_out = SYSTEMS[format_name]
    scene_names = sorted(path.name for path in (tmp_path / "scenes").iterdir())
    for name in scene_names:
        simulate_run(tmp_path / "scenes" / name, tmp_path / "run" / name)

    result = run_evaluate(tmp_path / "out", tmp_path / "run", "--held-out", held_out)
    assert list(result["image"]["videos"]) == scene_names
    assert any("skips videos" in note and "c1_cecum_t3_v1" in note for note in result["notes"])
    if format_name == "3dgs":
        shutil.rmtree(tmp_path / "run/c1_cecum_t3_v2")
        assert "missing" in run_failing_evaluate(tmp_path / "out", tmp_path / "run", "--held-out", held_out)


def test_truncated_trajectory_suggests_no_option(long_video_dataset, scenes_directory, tmp_path):
    simulate_endogslam(scenes_directory / "endogslam" / TEST_VIDEO, tmp_path / TEST_VIDEO)
    path = tmp_path / TEST_VIDEO / "eval/est_w2c.txt"
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))
    output = run_failing_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8")
    assert "truncated" in output and " --" not in output


def test_suggested_pattern_selects_one_run(long_video_dataset, scenes_directory, tmp_path):
    scene, directory = scenes_directory / "endogslam" / TEST_VIDEO, tmp_path / TEST_VIDEO
    old_psnrs = simulate_endogslam(scene, directory, sigma=4)
    (directory / "eval").rename(directory / "eval_old")
    psnrs_by_run = {"eval_old": old_psnrs, "eval": simulate_endogslam(scene, directory)}
    patterns = re.findall('"(.*?)"', run_failing_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8"))
    assert len(patterns) == 2
    for pattern in patterns:
        result = run_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8", "--pattern", pattern)
        assert list(result["signatures"]) == ["depth", "image", "pose"]
        assert result["image"]["over_frames"]["psnr"] == pytest.approx(np.mean(psnrs_by_run[pattern.split("/")[0]]))


def test_compare_explains_different_held_out_frames(long_video_dataset, scenes_directory, tmp_path):
    for format_name, (simulate_run, held_out) in SYSTEMS.items():
        simulate_run(scenes_directory / format_name / TEST_VIDEO, tmp_path / format_name / TEST_VIDEO)
        result = run_evaluate(long_video_dataset, tmp_path / format_name, "--held-out", held_out)
        (tmp_path / f"{format_name}.json").write_text(json.dumps(result))
    output = run_cli("compare", *tmp_path.glob("*.json"), exit_code=1)
    assert "held out different frames" in output and "same options" not in output


def test_last_iteration_is_scored_unless_pattern_selects_another(long_video_dataset, scenes_directory, tmp_path):
    scene = scenes_directory / "3dgs" / TEST_VIDEO
    early_psnrs = simulate_gaussian_splatting(scene, tmp_path / TEST_VIDEO, sigma=4, iteration=7000)
    final_psnrs = simulate_gaussian_splatting(scene, tmp_path / TEST_VIDEO, sigma=2, iteration=30000)
    for options, psnrs in (([], final_psnrs), (["--pattern", "ours_7000/renders/*"], early_psnrs)):
        result = run_evaluate(long_video_dataset, tmp_path, "--held-out", "0::8", *options)
        assert result["image"]["over_frames"]["psnr"] == pytest.approx(np.mean(psnrs))

    shutil.rmtree(tmp_path / TEST_VIDEO / "test")
    assert "--eval" in run_failing_evaluate(long_video_dataset, tmp_path, "--held-out", "0::8")


def test_ground_truth_trajectory_does_not_replace_missing_one(long_video_dataset, scenes_directory, tmp_path):
    simulate_endogslam(scenes_directory / "endogslam" / TEST_VIDEO, tmp_path / TEST_VIDEO)
    (tmp_path / TEST_VIDEO / "eval/est_w2c.txt").unlink()
    result = run_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8")
    assert list(result["signatures"]) == ["depth", "image"]


def test_parts_of_endogslam_output_are_scored(long_video_dataset, scenes_directory, tmp_path):
    simulate_endogslam(scenes_directory / "endogslam" / TEST_VIDEO, tmp_path / "run")
    directory = (tmp_path / "run/eval").rename(tmp_path / TEST_VIDEO)
    result = run_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8")
    assert result["depth"]["none"]["over_frames"]["abs_rel"] == pytest.approx(0.1, abs=2e-3)

    shutil.rmtree(directory / "depth")
    (directory / "color").rename(directory / "views")
    partial_result = run_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8")
    assert (partial_result["image"], partial_result["pose"]) == (result["image"], result["pose"])
    shutil.rmtree(directory / "views")
    assert run_evaluate(long_video_dataset, tmp_path, "--held-out", "7::8")["pose"] == result["pose"]
    assert "pass --held-out 7::8" in run_failing_evaluate(long_video_dataset, tmp_path, "--held-out", "0::8")


def test_exported_files_are_not_predictions(long_video_dataset, scenes_directory):
    output = run_failing_evaluate(long_video_dataset, scenes_directory / "endogslam", "--held-out", "7::8")
    assert "contains no predictions" in output
