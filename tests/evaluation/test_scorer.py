"""`Scorer`: incremental scoring, and the lifetime of its temporary directory."""

import gc
import pickle
import tempfile
import tracemalloc
import warnings

import numpy as np
import pytest

from c3vd_build import FrameDataset, Scorer, evaluate
from c3vd_build.errors import BadInput, BadSettings
from c3vd_build.evaluation.scorer import ScorerOptions
from support.constants import TEST_VIDEO, VAL_VIDEO
from support.predictions import (
    add_drift,
    assert_metrics_close,
    perturb_depth,
    read_true_depths_mm,
    read_true_trajectory,
    run_evaluate,
    save_depths,
    save_tum,
)


@pytest.fixture(scope="module")
def depths(long_video_dataset):
    """(40, 48, 48) perturbed depth predictions, in meters."""
    truths = read_true_depths_mm(long_video_dataset)
    return np.array([perturb_depth(truth, frame) / 1000 for frame, truth in truths.items()])


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    """An empty directory that `tempfile` uses as its default."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("align", "metric"), [("scale-shift", "boundary"), ("video-scale-shift", "bands"), ("median", "temporal")]
)
def test_shuffled_batches_score_like_saved_predictions(long_video_dataset, depths, tmp_path, align, metric):
    trajectory = add_drift(read_true_trajectory(long_video_dataset))
    save_depths(tmp_path / "predictions" / TEST_VIDEO, dict(enumerate(depths)))
    save_tum(tmp_path / f"predictions/{TEST_VIDEO}.txt", trajectory)
    options = ["--align", align, "--metric", metric, "--report", tmp_path / "files.html"]
    expected = run_evaluate(long_video_dataset, tmp_path / "predictions", *options)

    scorer = Scorer(long_video_dataset, align=align, metric=metric, report=tmp_path / "scorer.html")
    reused_buffer = np.empty((13, 1, 48, 48), np.float32)
    last_frame, *batched_frames = np.random.default_rng(0).permutation(40)
    for frames in np.split(np.array(batched_frames), 3):
        reused_buffer[:, 0] = depths[frames]
        scorer.add([TEST_VIDEO] * 13, frames, depth=reused_buffer)
        scorer.add(TEST_VIDEO, frames.tolist(), pose=trajectory[frames][None])
    scorer.add(TEST_VIDEO, last_frame, depth=depths[last_frame], pose=trajectory[last_frame, :3])
    result = scorer.result()

    assert result == scorer.result()
    # The TUM file rounds the poses, so their scores are only approximately equal.
    assert_metrics_close(result.pop("pose")["over_videos"], expected.pop("pose")["over_videos"])
    assert result == expected
    assert (tmp_path / "scorer.html").read_text() == (tmp_path / "files.html").read_text()


def test_inputs_have_only_cropped_color_and_intrinsics(dataset_template, write_crop_config):
    scorer = Scorer(dataset_template, config=write_crop_config([2, 4, 41, 33]), step=2)
    inputs = pickle.loads(pickle.dumps(scorer.inputs))
    assert len(inputs) == 5
    assert [item["frame_idx"] for item in inputs] == [0, 2, 4, 6, 8]
    item = inputs[2]
    uncropped_item = FrameDataset(dataset_template, "test")[4]
    assert item.keys() == {"sequence", "frame_idx", "rgb", "K"}
    assert np.array_equal(item["rgb"], uncropped_item["rgb"][4:34, 2:42])
    assert uncropped_item["K"] - item["K"] == pytest.approx(np.array([[0, 0, 2], [0, 0, 4], [0, 0, 0]]), abs=1e-5)


def test_add_accepts_tensors_from_a_data_loader(long_video_dataset, depths):
    torch = pytest.importorskip("torch")
    tensors = torch.tensor(depths, requires_grad=True).bfloat16()
    trajectory = read_true_trajectory(long_video_dataset)
    tensor_scorer = Scorer(long_video_dataset)
    for batch in torch.utils.data.DataLoader(tensor_scorer.inputs, batch_size=13, shuffle=True):
        frames = batch["frame_idx"]
        tensor_scorer.add(batch["sequence"], frames, depth=tensors[frames, None], pose=torch.tensor(trajectory)[frames])
    array_scorer = Scorer(long_video_dataset)
    array_scorer.add(TEST_VIDEO, range(40), depth=tensors.detach().float().numpy(), pose=trajectory)
    assert tensor_scorer.result() == array_scorer.result()


def test_relative_poses_connect_consecutive_inputs(long_video_dataset):
    trajectory = read_true_trajectory(long_video_dataset)[::3]
    scorer = Scorer(long_video_dataset, step=3, poses="curr2next")
    scorer.add(TEST_VIDEO, range(0, 39, 3), pose=np.linalg.inv(trajectory[1:]) @ trajectory[:-1])
    assert_metrics_close(scorer.result()["pose"]["over_videos"], {"ate_rigid_mm": 0, "tracked": 1})


@pytest.mark.parametrize("align", ["median", "video-median"])
@pytest.mark.parametrize(
    ("call", "error_type", "pattern"),
    [
        (lambda scorer, depth: scorer.result(), BadInput, f"{TEST_VIDEO}.*2-39"),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, 1, depth), BadInput, "depth.*frame 1 "),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, [1, 1], pose=[np.eye(4)] * 2), BadInput, "pose.*frame 1 "),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, 40, depth), BadInput, "frame 40"),
        (lambda scorer, depth: scorer.add(VAL_VIDEO, 2, depth), BadInput, f"{VAL_VIDEO}.*{TEST_VIDEO}"),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, [2, 3], depth), BadInput, r"\(48, 48\).*2 frames"),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, 2, depth * np.nan), BadInput, "frame 2 .*NaN"),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, 2, depth[:30]), BadInput, "48 x 30.*covers='view'"),
        (lambda scorer, depth: scorer.add(TEST_VIDEO, 2), BadSettings, "depth=.*pose="),
    ],
)
def test_invalid_call_raises(long_video_dataset, depths, align, call, error_type, pattern):
    scorer = Scorer(long_video_dataset, align=align)
    scorer.add(TEST_VIDEO, [0, 1], depths[:2])
    with pytest.raises(error_type, match=pattern):
        call(scorer, depths[2])


def test_unknown_keyword_is_rejected(long_video_dataset):
    with pytest.raises(TypeError, match="'pattern'"):
        Scorer(long_video_dataset, pattern="*.npy")


def test_every_option_is_documented():
    assert [name for name in ScorerOptions.__annotations__ if f" {name}: " not in Scorer.__doc__] == []


def test_result_rejects_transposed_depth(long_video_dataset):
    scorer = Scorer(long_video_dataset)
    scorer.add(TEST_VIDEO, range(40), [truth.T / 1000 for truth in read_true_depths_mm(long_video_dataset).values()])
    with pytest.raises(BadInput, match="transposed"):
        scorer.result()


@pytest.mark.parametrize("align", ["median", "video-median"])
def test_predictions_do_not_accumulate_in_memory(long_video_dataset, depths, align):
    scorer = Scorer(long_video_dataset, align=align)
    tracemalloc.start()
    for frame in range(40):
        scorer.add(TEST_VIDEO, frame, depths[frame].repeat(10, axis=0).repeat(10, axis=1))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    bytes_per_prediction = 480 * 480 * 4
    assert allocated_bytes < 8 * bytes_per_prediction


def test_temporary_directory_lasts_until_the_with_block_ends(long_video_dataset, depths, temporary_root):
    with Scorer(long_video_dataset, align="video-median") as scorer:
        scorer.add(TEST_VIDEO, range(39), depths[:39])
        with pytest.raises(BadInput, match="39"):
            scorer.result()
        scorer.add(TEST_VIDEO, 39, depths[39])
        assert scorer.result() == scorer.result()
        assert len(list(temporary_root.glob("*/*.npy"))) == 40
    assert list(temporary_root.iterdir()) == []


@pytest.mark.parametrize("align", ["median", "video-median"])
def test_closed_scorer_rejects_add_and_result(long_video_dataset, depths, align):
    scorer = Scorer(long_video_dataset, align=align)
    scorer.add(TEST_VIDEO, 0, depths[0])
    scorer.close()
    scorer.close()
    with pytest.raises(BadSettings, match=r"close\(\)"):
        scorer.add(TEST_VIDEO, 1, depths[1])
    with pytest.raises(BadSettings, match=r"close\(\)"):
        scorer.result()


def test_garbage_collection_deletes_temporary_directory_without_warning(long_video_dataset, depths, temporary_root):
    scorer = Scorer(long_video_dataset, align="video-median")
    scorer.add(TEST_VIDEO, 0, depths[0])
    assert len(list(temporary_root.iterdir())) == 1
    gc.collect()  # flush warnings from other tests' objects
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        del scorer
        gc.collect()
    assert caught_warnings == []
    assert list(temporary_root.iterdir()) == []


def test_evaluate_deletes_temporary_directory_when_the_model_raises(long_video_dataset, depths, temporary_root):
    def predict_once(rgb):
        if list(temporary_root.iterdir()):
            raise RuntimeError("model failure")
        return depths[0]

    with pytest.raises(RuntimeError) as error:
        evaluate(long_video_dataset, predict_once, align="video-median")
    assert error.tb  # the traceback references the scorer, so garbage collection cannot have cleaned up
    assert list(temporary_root.iterdir()) == []
