"""`Scorer` as a validation metric: partial results, merging, resetting and resized inputs."""

import pickle

import numpy as np
import pytest

from c3vd_build import FrameDataset, Scorer, evaluate
from c3vd_build.errors import BadInput, BadSettings
from support.constants import TEST_VIDEO, TRAIN_VIDEO
from support.predictions import add_drift, perturb_depth, read_true_depths_mm, read_true_trajectory


@pytest.fixture(scope="module")
def true_depths_mm(long_video_dataset):
    return read_true_depths_mm(long_video_dataset)


@pytest.fixture(scope="module")
def depths(true_depths_mm):
    return np.array([perturb_depth(truth, frame) / 1000 for frame, truth in true_depths_mm.items()])


def create_scorer(dataset, depths, frames, poses=None, **options):
    """Return a scorer with the predictions of `frames` of TEST_VIDEO."""
    scorer = Scorer(dataset, **options)
    for frame in frames:
        scorer.add(TEST_VIDEO, frame, depth=depths[frame], pose=None if poses is None else poses[frame])
    return scorer


def copy_by_pickling(scorer):
    return pickle.loads(pickle.dumps(scorer))


@pytest.mark.parametrize("frames", [[0], [0, 1], [38, 3, 17]])
def test_partial_result_scores_the_added_frames(long_video_dataset, true_depths_mm, depths, frames):
    scorer = create_scorer(long_video_dataset, depths, frames)
    with pytest.raises(BadInput, match=r"partial=True"):
        scorer.result()
    scores = scorer.result(partial=True)["depth"]["none"]["over_frames"]

    errors = []
    for frame in frames:
        is_valid = true_depths_mm[frame] > 0
        true_mm = true_depths_mm[frame][is_valid]
        errors.append(np.mean(np.abs((1000 * depths[frame][is_valid]).clip(max=100) - true_mm) / true_mm))
    assert scores["frames"] == len(frames)
    assert scores["abs_rel"] == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"align": "video-median", "metric": "temporal"}])
def test_partial_signatures_differ_from_complete_ones(long_video_dataset, depths, options):
    poses = add_drift(read_true_trajectory(long_video_dataset))
    scorer = create_scorer(long_video_dataset, depths, range(20), poses, **options)
    first_half = scorer.result(partial=True)
    scorer.add(TEST_VIDEO, range(20, 40), depth=depths[20:], pose=poses[20:])
    results = [first_half, scorer.result(partial=True), scorer.result()]

    assert first_half["pose"]["over_videos"]["tracked"] == 1
    assert results[1]["depth"] == results[2]["depth"]
    assert results[1]["pose"] == results[2]["pose"]
    assert len({result["signature"] for result in results}) == 3
    assert len({result["signatures"]["pose"] for result in results}) == 3
    assert len({str(result["signatures"]["depth"]) for result in results}) == 3


@pytest.mark.parametrize(
    ("misinterpret", "options"),
    [
        (np.fliplr, {}),
        (np.fliplr, {"size": 48}),
        (lambda depth: 1 / depth.clip(0.001), {"align": "median"}),
        (lambda depth: depth * 1000, {"align": "none"}),
    ],
)
def test_only_a_complete_result_refuses_misinterpreted_depth(long_video_dataset, true_depths_mm, misinterpret, options):
    depths = [misinterpret(depth_mm / 1000) for depth_mm in true_depths_mm.values()]
    scorer = create_scorer(long_video_dataset, depths, range(40), **options)
    with pytest.raises(BadInput, match="appear"):
        scorer.result()
    with pytest.warns(UserWarning, match="appear"):
        scorer.result(partial=True)


def test_partial_result_without_ground_truth_depth_is_nan(long_video_dataset, depths, tmp_path):
    options = {"step": 2, "report": tmp_path / "report.html", "csv": tmp_path / "scores.csv"}
    scores = create_scorer(long_video_dataset, depths, [1, 3], **options).result(partial=True)["depth"]["median"]
    assert scores["over_frames"]["frames"] == 0
    assert np.isnan(scores["over_frames"]["abs_rel"])


def test_partial_result_writes_the_report(long_video_dataset, depths, tmp_path):
    create_scorer(long_video_dataset, depths, range(8), report=tmp_path / "report.html").result(partial=True)
    assert "partial:yes" in (tmp_path / "report.html").read_text()


def test_partial_result_omits_videos_without_predictions(frames_template):
    scorer = Scorer(frames_template, ["train", "test"])
    depth_mm = read_true_depths_mm(frames_template)[2]
    scorer.add(TEST_VIDEO, 2, depth=depth_mm / 1000, pose=np.eye(4))
    with pytest.warns(UserWarning, match=TEST_VIDEO):  # one pose is too few to align
        result = scorer.result(partial=True)
    assert list(result["depth"]["median"]["videos"]) == list(result["pose"]["videos"]) == [TEST_VIDEO]
    assert "test(1 video, 1 frames)" in result["signature"]


def test_partial_result_scores_the_longest_chain_of_relative_poses(long_video_dataset):
    world_from_cameras = read_true_trajectory(long_video_dataset)
    next_from_curr = np.linalg.inv(world_from_cameras[1:]) @ world_from_cameras[:-1]
    scorer = Scorer(long_video_dataset, poses="curr2next")
    frames = [0, 1, *range(10, 17), 30]
    scorer.add(TEST_VIDEO, frames, pose=next_from_curr[frames])
    result = scorer.result(partial=True)
    assert "8 frames" in result["signatures"]["pose"]
    assert result["pose"]["over_videos"]["ate_rigid_mm"] < 1e-3


@pytest.mark.parametrize("rank_count", [1, 3, 7])
def test_merged_ranks_give_the_result_of_one_process(long_video_dataset, depths, tmp_path, rank_count):
    poses = add_drift(read_true_trajectory(long_video_dataset))
    expected = create_scorer(long_video_dataset, depths, range(40), poses, report=tmp_path / "one.html").result()

    shuffled_frames = np.random.default_rng(rank_count).permutation(40)
    padded_frames = np.resize(shuffled_frames, -(-40 // rank_count) * rank_count)  # as DistributedSampler pads
    rank_frames = [padded_frames[rank::rank_count] for rank in range(rank_count)]
    scorer = create_scorer(long_video_dataset, depths, rank_frames[0], poses, report=tmp_path / "merged.html")
    others = [create_scorer(long_video_dataset, depths, frames, poses) for frames in rank_frames[1:]]
    scorer.merge(scorer, *map(copy_by_pickling, [scorer, *others]))

    assert scorer.result() == expected
    assert (tmp_path / "merged.html").read_text() == (tmp_path / "one.html").read_text()


def test_merge_order_does_not_matter_if_a_shared_frame_differs(long_video_dataset, depths):
    poses = read_true_trajectory(long_video_dataset)
    first = create_scorer(long_video_dataset, depths, range(21), poses)
    second = create_scorer(long_video_dataset, depths * 1.01, range(20, 40), poses[[*range(20), 21, *range(21, 40)]])
    first_copy = copy_by_pickling(first)
    first.merge(second)
    second.merge(first_copy)
    assert first.result() == second.result()


@pytest.mark.parametrize(
    ("options", "other_options", "expected_text"),
    [
        ({"align": "video-median"}, {"align": "video-median"}, "video-median"),
        ({"metric": "temporal"}, {"metric": "temporal"}, "temporal"),
        ({}, {"align": "median"}, "align"),
        ({}, {"step": 2}, "split"),
        ({}, {"unit": "mm"}, "unit"),
        ({"size": 32}, {"size": 64}, "size"),
    ],
)
def test_refused_merge_changes_nothing(long_video_dataset, depths, options, other_options, expected_text):
    scorer = create_scorer(long_video_dataset, depths, [0], **options)
    other = create_scorer(long_video_dataset, depths, [2], **other_options)
    expected = scorer.result(partial=True)
    with pytest.raises(BadSettings, match=expected_text):
        scorer.merge(copy_by_pickling(other))
    assert scorer.result(partial=True) == expected


@pytest.mark.parametrize("align", ["median", "video-median"])
def test_reset_starts_the_next_epoch(long_video_dataset, depths, align):
    scorer = create_scorer(long_video_dataset, depths**2, range(5), [np.eye(4)] * 5, align=align)
    with pytest.raises(BadInput, match=r"reset\(\)"):
        scorer.add(TEST_VIDEO, 0, depth=depths[0])
    scorer.reset()
    scorer.add(TEST_VIDEO, range(40), depth=depths)
    assert scorer.result() == create_scorer(long_video_dataset, depths, range(40), align=align).result()


def test_pickled_copy_does_not_own_the_temporary_files(long_video_dataset, depths):
    scorer = create_scorer(long_video_dataset, depths, range(40), align="video-median")
    with copy_by_pickling(scorer) as closed_copy:
        expected = closed_copy.result()
    assert scorer.result() == expected
    stale_copy = copy_by_pickling(scorer)
    scorer.close()
    with pytest.raises(BadInput, match="original"):
        stale_copy.result()


def test_prefetched_ground_truth_is_not_used_for_another_video(frames_template):
    scorer = Scorer(frames_template, ["train", "test"], align="none")
    for name, frames in ((TEST_VIDEO, range(4)), (TRAIN_VIDEO, range(4, 8))):
        true_depths_mm = read_true_depths_mm(frames_template, name)
        for frame in frames:
            scorer.add(name, frame, depth=true_depths_mm[frame] / 1000)
    assert scorer.result(partial=True)["depth"]["none"]["over_frames"]["abs_rel"] < 1e-6


def test_one_poor_video_among_several_is_scored(frames_template):
    scorer = Scorer(frames_template, ["train", "test"], align="median")
    for name, exponent in ((TEST_VIDEO, 1.01), (TRAIN_VIDEO, 0.5)):
        for frame, depth_mm in read_true_depths_mm(frames_template, name).items():
            scorer.add(name, frame, depth=depth_mm**exponent)
    videos = scorer.result()["depth"]["median"]["videos"]
    assert videos[TRAIN_VIDEO]["abs_rel"] > 10 * videos[TEST_VIDEO]["abs_rel"]


@pytest.mark.parametrize("size", [(40, 24), 70])
def test_resized_inputs_equal_the_loaders_items(long_video_dataset, size):
    inputs = Scorer(long_video_dataset, size=size).inputs
    frames = FrameDataset(long_video_dataset, "test", size=size)
    for item, expected in zip(inputs[30:2:-9], frames[30:2:-9], strict=True):
        assert item["frame_idx"] == expected["frame_idx"]
        np.testing.assert_array_equal(item["rgb"], expected["rgb"])
        np.testing.assert_allclose(item["K"], expected["K"], rtol=1e-6)


def test_predictions_of_stretched_inputs_need_no_covers(long_video_dataset, true_depths_mm, tmp_path):
    remaining_depths_mm = iter(true_depths_mm.values())

    def predict_depth(rgb):
        assert rgb.shape == (48, 96, 3)
        return next(remaining_depths_mm).repeat(2, axis=1) / 1000

    result = evaluate(long_video_dataset, predict_depth, size=(96, 48))
    assert result["depth"]["none"]["over_frames"]["abs_rel"] < 1e-6
    assert "size:48x48" in result["signature"]
    with pytest.raises(BadSettings, match="size"):
        evaluate(long_video_dataset, tmp_path, size=(96, 48))
