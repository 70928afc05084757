"""`held_out`: the numbering of files, the formats of renders, and the frames that each task scores."""

import shutil

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from c3vd_build import Scorer, evaluate
from c3vd_build.errors import BadInput, BadSettings, IncompatibleDatasetError, NotFoundError
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO
from support.predictions import read_true_depths_mm, read_true_trajectory, save_depths
from support.renders import add_noise, compute_reference_psnr, read_true_images, save_image


@pytest.fixture(scope="module")
def true_images(long_video_dataset):
    return read_true_images(long_video_dataset)


@pytest.fixture(scope="module")
def renders(true_images):
    return {frame: add_noise(image, seed=frame) for frame, image in true_images.items()}


@pytest.fixture
def save_renders(renders, tmp_path):
    """A function that saves the render of each frame under the corresponding number, by default its index."""

    def save(frames, numbers=None, directory="renders"):
        for frame, number in zip(frames, numbers or frames, strict=True):
            save_image(tmp_path / TEST_VIDEO / directory / f"{number:04d}.png", renders[frame])

    return save


@pytest.fixture
def assert_scored_frames(true_images, renders):
    def assert_frames(result, frames):
        expected_psnr = np.mean([compute_reference_psnr(renders[frame], true_images[frame]) for frame in frames])
        scores = result["image"]["over_frames"]
        assert (scores["frames"], scores["psnr"]) == (len(frames), pytest.approx(expected_psnr))

    return assert_frames


@pytest.fixture
def range_config(tmp_path):
    """A config whose test split is frames 8 to 39, so that positions differ from frame indices."""
    path = tmp_path / "range.toml"
    path.write_text(f'[splits]\ntest = ["{TEST_VIDEO}:8-39"]')
    return path


@pytest.mark.parametrize(
    ("frames", "numbers"),
    [
        ([15, 23, 31, 39], [15, 23, 31, 39]),
        ([15, 23, 31, 39], [7, 15, 23, 31]),
        ([15, 23, 31, 39], [0, 1, 2, 3]),
        (range(40), range(40)),
        (range(8, 40), range(8, 40)),
        (range(8, 40), range(32)),
        (range(11, 40, 4), range(11, 40, 4)),
    ],
)
def test_numberings(long_video_dataset, tmp_path, range_config, save_renders, assert_scored_frames, frames, numbers):
    save_renders(frames, numbers)
    result = evaluate(long_video_dataset, tmp_path, config=range_config, held_out="7::8")
    assert_scored_frames(result, [15, 23, 31, 39])


def test_ambiguous_numbering_is_refused(long_video_dataset, tmp_path, range_config, save_renders):
    range_config.write_text(f'[splits]\ntest = ["{TEST_VIDEO}:4-39"]')
    save_renders(range(0, 33, 4))
    with pytest.raises(BadInput, match=r"ambiguous.*frame 28 is file 28 by frame index, but file 24 by position"):
        evaluate(long_video_dataset, tmp_path, config=range_config, held_out="0::12")


def test_training_renders_in_order_are_refused(long_video_dataset, tmp_path, save_renders):
    save_renders([frame for frame in range(40) if frame % 8], range(35))
    with pytest.raises(BadInput, match=r"35 files numbered 0, 1, 2, ..., 34, but held_out='0::8' selects 5 frames"):
        evaluate(long_video_dataset, tmp_path, held_out="0::8")


def test_positions_count_frames_of_step(long_video_dataset, tmp_path, save_renders, assert_scored_frames):
    save_renders([14, 30], [7, 15])
    result = evaluate(long_video_dataset, tmp_path, step=2, held_out=slice(7, None, 8))
    assert_scored_frames(result, [14, 30])
    assert "step:2 | held-out:7::8" in result["signatures"]["image"]


def test_renders_of_other_frames_are_refused_unless_named_by_frame(long_video_dataset, tmp_path, save_renders):
    save_renders(range(0, 40, 8), range(5))
    with pytest.raises(BadInput, match="pass held_out='0::8'"):
        evaluate(long_video_dataset, tmp_path, held_out="7::8")
    shutil.rmtree(tmp_path / TEST_VIDEO)
    save_renders(range(0, 40, 8), range(7, 40, 8))
    with pytest.warns(UserWarning, match="fit positions 0::8 better"):
        evaluate(long_video_dataset, tmp_path, held_out="7::8")


def test_dark_corners_of_fisheye_view_are_not_scored(raw_template, tmp_path):
    options = ["--include", TEST_VIDEO, "--view", "fisheye", "--layout", "frames", "--workers", 1]
    run_cli(raw_template, tmp_path / "out", *options)
    render = add_noise(read_true_images(tmp_path / "out")[7])
    tables = []
    for corner_value in (0, 255):
        render[:4, :4] = corner_value
        save_image(tmp_path / "run" / TEST_VIDEO / "7.png", render)
        tables.append(evaluate(tmp_path / "out", tmp_path / "run", held_out="7::8")["image"])
    assert tables[0] == tables[1]


def test_copy_of_ground_truth_warns(long_video_dataset, tmp_path, true_images):
    for frame in range(7, 40, 8):
        save_image(tmp_path / TEST_VIDEO / f"{frame}.png", true_images[frame])
    with pytest.warns(UserWarning, match="equal the ground truth"):
        evaluate(long_video_dataset, tmp_path, held_out="7::8")


@pytest.mark.parametrize(
    "value", ["7", "7:8", "7::0", "-1::8", "0:40:8", 8, slice(0, 40, 8), slice(7), slice(0.5, None, 8)]
)
def test_invalid_value_is_refused(long_video_dataset, value):
    with pytest.raises(BadSettings, match="expected START::STEP"):
        Scorer(long_video_dataset, held_out=value)


def test_start_beyond_video_is_refused(long_video_dataset):
    with pytest.raises(IncompatibleDatasetError, match="selects no frame"):
        Scorer(long_video_dataset, held_out="40::8")


def test_color_needs_held_out(long_video_dataset, tmp_path, save_renders, assert_scored_frames):
    save_renders(range(3, 40, 5))
    with pytest.raises(NotFoundError, match="pass held_out='3::5'"):
        evaluate(long_video_dataset, tmp_path)
    depths_m = {frame: depth_mm / 1000 for frame, depth_mm in read_true_depths_mm(long_video_dataset).items()}
    save_depths(tmp_path / TEST_VIDEO, depths_m)
    assert "image" not in evaluate(long_video_dataset, tmp_path)

    for directory in ("gt", "plots", "depth_vis", "masks"):
        save_renders([0] * 8, range(3, 40, 5), directory)
    result = evaluate(long_video_dataset, tmp_path, held_out="3::5")
    assert_scored_frames(result, range(3, 40, 5))
    assert result["depth"]["none"]["over_frames"]["frames"] == 8


def test_several_color_sets_need_pattern(long_video_dataset, tmp_path, save_renders, assert_scored_frames):
    save_renders(range(7, 40, 8), directory="fine")
    save_renders([0] * 5, range(7, 40, 8), directory="coarse")
    with pytest.raises(BadInput, match=r'"fine/\*.png"'):
        evaluate(long_video_dataset, tmp_path, held_out="7::8")
    assert_scored_frames(evaluate(long_video_dataset, tmp_path, held_out="7::8", pattern="fine/*.png"), range(7, 40, 8))


@pytest.mark.parametrize("is_stack", [False, True])
def test_depth_of_held_out_frames(long_video_dataset, tmp_path, is_stack):
    depths_mm = read_true_depths_mm(long_video_dataset)
    depths_m = [1.1 * depths_mm[frame] / 1000 for frame in range(7, 40, 8)]
    if is_stack:
        np.save(tmp_path / f"{TEST_VIDEO}.npy", depths_m)
    else:
        save_depths(tmp_path / TEST_VIDEO, dict(enumerate(depths_m)))
    with pytest.raises(BadInput, match="pass held_out='7::8' or held_out='0::8'"):
        evaluate(long_video_dataset, tmp_path)
    result = evaluate(long_video_dataset, tmp_path, held_out="7::8")
    assert result["depth"]["none"]["over_frames"]["abs_rel"] == pytest.approx(0.1, abs=2e-3)

    with Scorer(long_video_dataset, held_out="7::8") as scorer:
        for item in scorer.inputs:
            scorer.add(item["sequence"], item["frame_idx"], depth=1.1 * depths_mm[item["frame_idx"]] / 1000)
        assert scorer.result()["signatures"] == result["signatures"]


def test_poses_are_scored_on_other_frames(long_video_dataset, tmp_path):
    poses = read_true_trajectory(long_video_dataset)
    np.save(tmp_path / f"{TEST_VIDEO}.npy", np.delete(poses, np.s_[7::8], axis=0))
    with pytest.raises(BadInput, match="pass held_out='7::8'"):
        evaluate(long_video_dataset, tmp_path)
    result = evaluate(long_video_dataset, tmp_path, held_out="7::8")
    scores = result["pose"]["over_videos"]
    assert (scores["tracked"], scores["ate_all_mm"]) == pytest.approx((1, 0), abs=1e-6)

    poses[7::8, :3, 3] += 0.001
    np.save(tmp_path / f"{TEST_VIDEO}.npy", poses)
    assert evaluate(long_video_dataset, tmp_path, held_out="7::8") == result


@pytest.mark.parametrize("format_name", ["rgba.png", "16-bit.png", "palette.png", "gray.png", "float.tiff", "rgb.jpg"])
def test_render_formats(long_video_dataset, tmp_path, true_images, renders, format_name):
    path = tmp_path / TEST_VIDEO / "renders" / f"7_{format_name.replace('16-', '')}"
    path.parent.mkdir(parents=True)
    render = renders[7]
    if format_name == "16-bit.png":
        cv2.imwrite(str(path), render[..., ::-1] * np.uint16(257))
    elif format_name == "float.tiff":
        tifffile.imwrite(path, (render / 255).astype(np.float32), photometric="rgb")
    else:
        mode = {"rgba.png": "RGBA", "palette.png": "P", "gray.png": "L", "rgb.jpg": "RGB"}[format_name]
        Image.fromarray(render).convert(mode).save(path)
        render = np.array(Image.open(path).convert("RGB"))
    result = evaluate(long_video_dataset, tmp_path, held_out="7::40")
    assert result["image"]["over_frames"]["psnr"] == pytest.approx(compute_reference_psnr(render, true_images[7]))

    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(BadInput, match="truncated"):
        evaluate(long_video_dataset, tmp_path, held_out="7::40")


def test_render_must_have_size_of_view_or_crop(long_video_dataset, tmp_path, true_images, renders, write_crop_config):
    path, crop = tmp_path / TEST_VIDEO / "7.png", np.s_[4:40, 10:30]
    protocol = write_crop_config([10, 4, 29, 39])
    expected_psnr = compute_reference_psnr(renders[7][crop], true_images[7][crop])
    for render in (renders[7], renders[7][crop]):
        save_image(path, render)
        result = evaluate(long_video_dataset, tmp_path, held_out="7::40", protocol=protocol)
        assert result["image"]["over_frames"]["psnr"] == pytest.approx(expected_psnr)
        assert "crop-10-4-29-39" in result["signatures"]["image"]
    with pytest.raises(BadInput, match="is 20 x 36 px, expected 48 x 48 px"):
        evaluate(long_video_dataset, tmp_path, held_out="7::40")


def test_uncropped_depth_is_never_resized_to_crop(long_video_dataset, tmp_path):
    noise = np.random.default_rng(0).uniform(0.7, 1.3, (48, 48))  # hides the margin from the hypothesis test
    depths_mm = read_true_depths_mm(long_video_dataset)
    save_depths(tmp_path / TEST_VIDEO, {frame: noise * depth_mm / 1000 for frame, depth_mm in depths_mm.items()})
    protocol = tmp_path / "crop.toml"
    protocol.write_text("[evaluate]\ncrop = [1, 1, 46, 46]")
    with pytest.raises(BadInput, match="size of the uncropped view"):
        evaluate(long_video_dataset, tmp_path, protocol=protocol)
    result = evaluate(long_video_dataset, tmp_path, protocol=protocol, held_out="7::8")
    expected_abs_rel = np.abs(noise[1:47, 1:47] - 1).mean()
    assert result["depth"]["none"]["over_frames"]["abs_rel"] == pytest.approx(expected_abs_rel, abs=1e-3)


def test_video_without_depth_or_poses(raw_template, tmp_path):
    unlabeled = shutil.ignore_patterns("depth", "occlusion*", "*.obj", "pose*")
    raw = shutil.copytree(raw_template, tmp_path / "raw", ignore=unlabeled)
    build_dataset(raw, tmp_path / "out", "--include", TEST_VIDEO, "--layout", "frames")
    truth = read_true_images(tmp_path / "out")[7]
    save_image(tmp_path / "run" / TEST_VIDEO / "0.png", add_noise(truth))
    result = evaluate(tmp_path / "out", tmp_path / "run", held_out="7::8")
    assert result["image"]["over_frames"]["psnr"] == pytest.approx(compute_reference_psnr(add_noise(truth), truth))
