"""`ClipDataset` by baseline and by covisibility, compared with an exhaustive search through `warp`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, warp
from c3vd_build.core.cameras import Pinhole
from c3vd_build.core.covisibility import PosedDepth, find_clip_steps
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_cli
from support.constants import REAL_DATA_DIRECTORY, TRAIN_VIDEO, requires_real_data
from support.files import read_raw_poses, stat_files, write_raw_poses
from support.reference_geometry import compute_pinhole_rays

PROGRESS_LABEL = "Measuring covisibility"
TOLERANCE = 0.01  # of the estimate


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_clips(root, length=2, **arguments):
    return [clip["frame_idx"].tolist() for clip in ClipDataset(root, length=length, columns=[], **arguments)]


def measure_covisibility(first, second, camera):
    fractions = []
    for source, target in ((first, second), (second, first)):
        target_from_source = np.linalg.inv(target["pose_cam2world"]) @ source["pose_cam2world"]
        warped = warp(target["depth"], source["depth"], target_from_source, camera)
        is_visible = warped.valid & (np.abs(warped.image - warped.depth) <= 0.01 * warped.depth)
        fractions.append(is_visible.sum() / (source["depth"] > 0).sum())
    return min(fractions)


def assert_pairs_meet_bounds(pairs, items, camera, low, high):
    """Assert that each frame's successor is the first under `high`, and that no frame lacks one that it should have."""
    next_frames = dict(pairs)
    assert next_frames
    for frame, item in items.items():
        for later_frame in (other for other in items if other > frame):
            covisibility = measure_covisibility(item, items[later_frame], camera)
            if later_frame == next_frames.get(frame):
                assert low - TOLERANCE <= covisibility <= high + TOLERANCE
                break
            if covisibility < high - TOLERANCE:
                assert frame not in next_frames and covisibility < low + TOLERANCE
                break


def assert_dataset_meets_bounds(root, bounds, **arguments):
    frames = FrameDataset(root, columns=["depth"], **arguments)
    items, camera = {item["frame_idx"]: item for item in frames}, frames.camera(frames.index[0][0])
    assert_pairs_meet_bounds(list_clips(root, covisibility=bounds, **arguments), items, camera, *bounds)


@pytest.mark.parametrize("arguments", [{}, {"size": (64, 16), "crop": True}, {"size": 40}])
@pytest.mark.parametrize("template", ["dataset_template", "fisheye_template"])
def test_pairs_meet_bounds_in_the_item_view(request, template, arguments):
    assert_dataset_meets_bounds(request.getfixturevalue(template), (0.1, 0.6), **arguments)


@requires_real_data
def test_pairs_of_real_frames_meet_bounds(output_directory):
    run_cli(REAL_DATA_DIRECTORY / "v1/trans_t1_a", output_directory, "--layout", "frames", "--workers", 1)
    assert_dataset_meets_bounds(output_directory, (0.7, 0.75))
    assert_dataset_meets_bounds(output_directory, (0.3, 0.7), size=(518, 294), crop=True)


def test_search_skips_no_match_in_a_video_that_pauses_and_reverses():
    times = np.concatenate([np.linspace(0, 1, 14), np.full(4, 1), np.linspace(1, -1, 6), np.linspace(-1, 5, 12)])
    camera, rays = Pinhole(96, 96, 90), compute_pinhole_rays(96, 96, 90)
    poses = [compute_camera_pose(0, abs(time)) for time in times]
    frames = [PosedDepth(index, cast_rays(*rays, pose).depth_mm.astype("f4"), pose) for index, pose in enumerate(poses)]
    items = {frame: {"depth": depth, "pose_cam2world": pose} for frame, depth, pose in frames}
    pairs = [(step.frame, step.next_frame) for step in find_clip_steps(camera, frames, 0.7)]
    assert_pairs_meet_bounds(pairs, items, camera, 0, 0.7)


def test_search_skips_no_match_when_covisibility_falls_by_the_entire_loss():
    """The camera moves parallel to a plane, by 4% of the image width per frame, so 8 frames lose 32%."""
    poses = np.tile(np.eye(4), (20, 1, 1))
    poses[:, 0, 3] = 0.08 * np.arange(20)
    frames = [PosedDepth(index, np.ones((100, 100), np.float32), pose) for index, pose in enumerate(poses)]
    steps = find_clip_steps(Pinhole(100, 100, 90), frames, 0.7)
    assert sorted(step[:2] for step in steps) == [(frame, frame + 8) for frame in range(12)]


def test_hub_dataset_gives_the_same_clips(fake_hub, dataset_template, cache_directory):
    fake_hub.commit_dataset(dataset_template)
    clips = list_clips(REPO_ID, covisibility=(0.1, 0.7))
    shutil.rmtree(cache_directory)
    assert clips == list_clips(dataset_template, covisibility=(0.1, 0.7))


def test_clip_is_a_chain_of_pairs_without_a_step_under_low(dataset_template):
    next_frames = dict(list_clips(dataset_template, covisibility=(0, 0.75)))
    expected = [[first, second, next_frames[second]] for first, second in next_frames.items() if second in next_frames]
    assert list_clips(dataset_template, 3, covisibility=(0, 0.75)) == expected
    assert 0 < len(list_clips(dataset_template, covisibility=(0.7, 0.75))) < len(next_frames)
    assert_dataset_meets_bounds(dataset_template, (0.7, 0.75))


@pytest.mark.parametrize("template", ["dataset_template", "frames_template"])
def test_each_next_frame_is_the_first_at_the_baseline(request, template):
    positions_mm = np.array([compute_camera_pose(0, frame)[:3, 3] for frame in range(10)])
    is_distant = np.triu(np.linalg.norm(positions_mm[:, None] - positions_mm, axis=-1) >= 1.95)
    next_frames = {frame: row.argmax() for frame, row in enumerate(is_distant) if row.any()}
    expected = [[first, second, next_frames[second]] for first, second in next_frames.items() if second in next_frames]
    assert list_clips(request.getfixturevalue(template), 3, baseline_mm=1.95) == expected


def test_clips_respect_discontinuities_ranges_and_missing_labels(raw_directory, output_directory):
    poses = read_raw_poses(raw_directory / TRAIN_VIDEO)
    poses[5:, :3, 3] += 100
    write_raw_poses(raw_directory / TRAIN_VIDEO, poses)
    (raw_directory / TRAIN_VIDEO / "depth/0002_depth.tiff").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO, "--skip-bad", "--layout", "frames")
    assert list_clips(output_directory, 4, covisibility=(0, 1)) == [[0, 1, 3, 4], [5, 6, 7, 8], [6, 7, 8, 9]]
    assert list_clips(output_directory, 4, covisibility=(0, 1), videos="*:1-8") == [[5, 6, 7, 8]]
    assert list_clips(output_directory, 5, baseline_mm=0.1) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert list_clips(output_directory, 5, baseline_mm=0.1, require="depth") == [[5, 6, 7, 8, 9]]


@pytest.mark.parametrize("arguments", [{"baseline_mm": 1}, {"covisibility": (0, 1)}])
def test_video_without_poses_has_no_clip(raw_directory, output_directory, arguments):
    (raw_directory / TRAIN_VIDEO / "pose.txt").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    with pytest.raises(BadSettings, match=f"No clip .* {next(iter(arguments))}="):
        list_clips(output_directory, **arguments)


def test_cache_is_reused_only_for_the_same_search(built_dataset, raw_directory, capsys):
    def is_searched(**arguments):
        list_clips(built_dataset, **{"covisibility": (0.1, 0.7)} | arguments)
        return PROGRESS_LABEL in capsys.readouterr().err

    original_files = stat_files(built_dataset)
    assert is_searched() and not is_searched() and not is_searched(length=3, covisibility=(0.2, 0.7))
    assert is_searched(covisibility=(0.1, 0.6)) and is_searched(split="val") and is_searched(videos="*:2-9")
    assert is_searched(size=(64, 32)) and is_searched(size=(64, 32), crop=True)
    assert stat_files(built_dataset) == original_files

    depth_directory = raw_directory / TRAIN_VIDEO / "depth"
    shutil.copy(depth_directory / "0009_depth.tiff", depth_directory / "0001_depth.tiff")
    build_dataset(raw_directory, built_dataset, "--trust-poses")
    assert_dataset_meets_bounds(built_dataset, (0.1, 0.7))


def test_truncated_or_unwritable_cache_gives_the_same_clips(dataset_template, cache_directory):
    expected = list_clips(dataset_template, covisibility=(0.1, 0.7))
    (path,) = cache_directory.rglob("*.json")
    path.write_bytes(path.read_bytes()[:-9])
    assert list_clips(dataset_template, covisibility=(0.1, 0.7)) == expected
    shutil.rmtree(cache_directory)
    cache_directory.touch()  # unlike a permission, this also stops root
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME") as records:
        assert list_clips(dataset_template, covisibility=(0.1, 0.7)) == expected
    assert [record.filename for record in records] == [__file__]


def test_concurrent_ranks_search_once(dataset_template, capsys):
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: list_clips(dataset_template, covisibility=(0.1, 0.7)), range(3))
    assert others == [first, first] and capsys.readouterr().err.count(f"{PROGRESS_LABEL}:   0%") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"covisibility": value}, "0 <= low < high <= 1") for value in (0.5, (0.7, 0.3), (30, 70), (0, np.nan))),
        ({"covisibility": (0.3, 0.7), "stride": 2}, "mutually exclusive"),
        ({"covisibility": (0.3, 0.7), "baseline_mm": 2}, "mutually exclusive"),
        ({"baseline_mm": (1, 2)}, "expected a number > 0"),
    ],
)
def test_invalid_spacing_is_rejected(dataset_template, arguments, message):
    with pytest.raises(BadSettings, match=message):
        ClipDataset(dataset_template, **arguments)


def test_worker_processes_give_the_same_clips(dataset_template, cache_directory, monkeypatch):
    expected = list_clips(dataset_template, split=None, covisibility=(0.1, 0.7))
    shutil.rmtree(cache_directory)
    monkeypatch.setattr("c3vd_build.loaders.covisibility._MIN_FRAMES_PER_WORKER", 15)
    assert list_clips(dataset_template, split=None, covisibility=(0.1, 0.7)) == expected
