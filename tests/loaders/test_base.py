"""The behavior that all loaders share: indexing, `columns`, `require`, caching and use in worker processes."""

import multiprocessing
import pickle
import shutil
import sys

import numpy as np
import pytest

from c3vd_build import BadSettings, ClipDataset, FrameDataset, TripletDataset
from c3vd_build.storage import png
from fakes.hub import REPO_ID
from support.commands import build_dataset, run_subprocess
from support.constants import TRAIN_VIDEO

POOL_SCRIPT = """
import multiprocessing, sys, c3vd_build
dataset = c3vd_build.ClipDataset(sys.argv[1], length=2)
expected = [int(item["rgb"].sum()) for item in dataset]
with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
    print([int(item["rgb"].sum()) for item in pool.map(dataset.__getitem__, range(len(dataset)))] == expected)
"""

SIDE_EFFECTS_SCRIPT = """
import logging, os, sys, warnings
import cv2

def get_process_state():
    return cv2.utils.logging.getLogLevel(), list(warnings.filters), list(logging.root.handlers), dict(os.environ)

state = get_process_state()
import c3vd_build
for loader in (c3vd_build.FrameDataset, c3vd_build.ClipDataset, c3vd_build.TripletDataset):
    dataset = loader(sys.argv[1])
    dataset.fetch()
    c3vd_build.augment(c3vd_build.flip(dataset[0]), 10)
assert get_process_state() == state
print(sorted({"pyarrow", "loky", "huggingface_hub"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("loader_class", "split", "expected"),
    [
        (FrameDataset, "val", "<FrameDataset of 'out', split 'val', 10 items>"),
        (ClipDataset, "train", "<ClipDataset of 'out', split 'train', 3 items>"),
        (TripletDataset, None, "<TripletDataset of 'out', splits 'train', 'val', 'test', 24 items>"),
    ],
)
def test_repr_names_dataset_split_and_length(built_dataset, monkeypatch, loader_class, split, expected):
    monkeypatch.chdir(built_dataset.parent)
    dataset = loader_class(built_dataset.relative_to(built_dataset.parent), split)
    assert repr(dataset) == repr(pickle.loads(pickle.dumps(dataset))) == expected


def test_repr_names_hub_revision(fake_hub, dataset_template):
    fake_hub.commit_dataset(dataset_template)
    assert f"{REPO_ID!r} at revision 'main'" in repr(FrameDataset(REPO_ID, revision="main"))


def test_indexing_accepts_slices_and_numpy_integers(dataset_template):
    dataset = FrameDataset(dataset_template)
    assert [item["frame_idx"] for item in dataset[-3::2]] == [7, 9]
    assert dataset[np.int64(-1)]["frame_idx"] == 9


def test_indexing_rejects_invalid_index(dataset_template):
    dataset = FrameDataset(dataset_template)
    with pytest.raises(IndexError, match=r"\b10\b.*\b10\b"):
        dataset[10]
    with pytest.raises(TypeError, match="'rgb'"):
        dataset["rgb"]


def test_unknown_column_is_rejected(dataset_template):
    with pytest.raises(BadSettings, match=r"'normal'.*normals"):
        FrameDataset(dataset_template, columns=["normal"])


@pytest.mark.parametrize(
    "open_dataset",
    [
        lambda root: FrameDataset(root, None, size=(40, 30), columns=["rgb", "depth", "normals"]),
        lambda root: ClipDataset(root, length=3, stride=2),
        TripletDataset,
        lambda root: TripletDataset(root, baseline_mm=2, columns=["flow_prev", "covisible_next", "depth_prev"]),
    ],
)
def test_both_layouts_yield_equal_items(dataset_template, frames_template, open_dataset):
    assert open_dataset(dataset_template).index == open_dataset(frames_template).index != []
    np.testing.assert_equal(list(open_dataset(dataset_template)), list(open_dataset(frames_template)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_require_filters_items_by_label(raw_directory, output_directory):
    shutil.copytree(raw_directory / TRAIN_VIDEO / "rgb", raw_directory / "c1_cecum_t2_v1/rgb")
    (raw_directory / TRAIN_VIDEO / "depth/0004_depth.tiff").unlink()
    build_dataset(raw_directory, output_directory, "--include", "*_t[12]_*")
    assert len(FrameDataset(output_directory)) == 20
    assert FrameDataset(output_directory, require="pose").index == [(TRAIN_VIDEO, frame) for frame in range(10)]

    labels = ["depth", "pose"]
    frames = FrameDataset(output_directory, require=labels)
    triplets = TripletDataset(output_directory, require=labels)
    clips = ClipDataset(output_directory, length=3, stride=2, require=labels)
    assert frames.index == [(TRAIN_VIDEO, frame) for frame in range(10) if frame != 4]
    assert [frame for _, frame in triplets.index] == [1, 2, 3, 5, 6, 7, 8]
    assert [frame for _, frame in clips.index] == [1, 3, 5]

    for loader in (FrameDataset, ClipDataset, TripletDataset):
        with pytest.raises(BadSettings, match=r"'train'.*require=\['depth', 'pose'\]"):
            loader(output_directory, videos="*_t2_*", require=labels)
    with pytest.raises(BadSettings, match="'poses'"):
        FrameDataset(output_directory, require=["poses"])


def test_sequential_reading_decodes_only_selected_columns_once(dataset_template, monkeypatch):
    decoded_images = []
    decode_png = png.decode
    monkeypatch.setattr(png, "decode", lambda data: decoded_images.append(data) or decode_png(data))
    item = FrameDataset(dataset_template, columns=["depth"])[3]
    assert len(decoded_images) == 1
    assert "rgb" not in item and {"K", "pose_cam2world", "sequence", "valid"} <= item.keys()
    decoded_images.clear()
    list(TripletDataset(dataset_template, stride=2, columns=["rgb_prev", "rgb_curr", "rgb_next"]))
    assert len(decoded_images) == 10


def test_modifying_an_item_does_not_affect_other_items(dataset_template):
    dataset = TripletDataset(dataset_template)
    for value in dataset[0].values():
        if isinstance(value, np.ndarray):
            value[...] = 0
    np.testing.assert_equal(dataset[:2], TripletDataset(dataset_template)[:2])


@pytest.mark.parametrize(
    "start_method", sorted({"fork", "forkserver", "spawn"} & set(multiprocessing.get_all_start_methods()))
)
def test_worker_processes_yield_equal_items(dataset_template, start_method):
    output = run_subprocess("-c", POOL_SCRIPT, dataset_template, start_method, command=[sys.executable])
    assert output.startswith("True")


def test_pickled_dataset_is_small_and_loads_without_torch(demo_directory, tmp_path):
    dataset = TripletDataset(demo_directory / "out")
    expected_sum = dataset[3]["rgb_next"].sum()  # fills the array cache, which the pickle must omit
    (tmp_path / "pickle").write_bytes(pickle.dumps(dataset))
    assert (tmp_path / "pickle").stat().st_size < 50_000
    code = "import pickle, sys; print(pickle.load(open('pickle', 'rb'))[3]['rgb_next'].sum(), 'torch' in sys.modules)"
    assert run_subprocess("-c", code, command=[sys.executable], cwd=tmp_path) == f"{expected_sum} False\n"


def test_local_loading_preserves_process_state_and_avoids_slow_imports(dataset_template):
    assert run_subprocess("-c", SIDE_EFFECTS_SCRIPT, dataset_template, command=[sys.executable]) == "[]\n"


@pytest.mark.parametrize("loader", [FrameDataset, ClipDataset, TripletDataset])
def test_get_item_finds_an_item_by_sequence_and_frame(dataset_template, loader):
    dataset = loader(dataset_template, None)
    sequence, frame = dataset.index[-2]
    item = dataset.get_item(sequence, np.int64(frame))
    assert item["sequence"] == sequence and np.ravel(item["frame_idx"])[0] == frame
    for invalid_frame in (10, -1, "1"):
        with pytest.raises(BadSettings, match=r"Available frames: \d-\d"):
            dataset.get_item(sequence, invalid_frame)
    with pytest.raises(BadSettings, match="selected videos"):
        loader(dataset_template, "val").get_item(TRAIN_VIDEO, 1)
