"""The `mesh` method of the loaders."""

import numpy as np
import pytest

from c3vd_build import BadSettings, C3VDError, ClipDataset, FrameDataset
from fakes.hub import REPO_ID
from support.commands import build_dataset
from support.constants import TRAIN_VIDEO, VAL_VIDEO


def test_mesh_equals_raw_mesh_in_meters(raw_template, dataset_template):
    records = [line.split() for line in (raw_template / TRAIN_VIDEO / "coverage_mesh.obj").read_text().splitlines()]
    expected_vertices_mm = np.float64([record[1:4] for record in records if record[:1] == ["v"]])
    mesh = ClipDataset(dataset_template).mesh(TRAIN_VIDEO)
    np.testing.assert_allclose(mesh.vertices * 1000, expected_vertices_mm)
    assert len(mesh.faces) == sum(record[:1] == ["f"] for record in records)
    assert 0 < mesh.observed.mean() < 1


@pytest.mark.parametrize("sequence", [VAL_VIDEO, f"{TRAIN_VIDEO} (mirrored)"])
def test_mesh_rejects_unselected_or_mirrored_sequence(dataset_template, sequence):
    with pytest.raises(BadSettings) as error_info:
        ClipDataset(dataset_template).mesh(sequence)
    assert f"sequence={sequence!r}" in error_info.value.message


def test_missing_mesh_error_names_the_video(raw_directory, output_directory):
    (raw_directory / TRAIN_VIDEO / "coverage_mesh.obj").unlink()
    build_dataset(raw_directory, output_directory, "--include", TRAIN_VIDEO)
    dataset = FrameDataset(output_directory)
    with pytest.raises(C3VDError, match=TRAIN_VIDEO):
        dataset.mesh(TRAIN_VIDEO)


def test_hub_mesh_is_downloaded_on_first_use(fake_hub, dataset_template):
    fake_hub.commit_dataset(dataset_template)
    dataset = FrameDataset(REPO_ID)
    fetched_paths = set(fake_hub.downloaded_paths)
    expected = FrameDataset(dataset_template).mesh(TRAIN_VIDEO)
    np.testing.assert_array_equal(dataset.mesh(TRAIN_VIDEO).observed, expected.observed)
    assert fake_hub.downloaded_paths - fetched_paths == {f"meshes/{TRAIN_VIDEO}.obj.gz"}
