"""Reading of every released format version. Never regenerate the datasets in tests/data/formats/."""

import json
import shutil

import msgspec
import numpy as np
import pytest

from c3vd_build import ClipDataset, FrameDataset, TripletDataset, evaluate, verify
from c3vd_build.errors import CorruptDatasetError, NotFoundError, UnsupportedFormatError
from c3vd_build.storage import migrations
from c3vd_build.storage.dataset_card import _render_text
from c3vd_build.storage.manifest import FORMAT_VERSION, RESAMPLING_VERSION, Manifest
from c3vd_build.synthetic.writer import write_raw_videos
from support.commands import build_dataset, run_cli
from support.constants import PROJECT_ROOT
from support.files import hash_files, read_manifest
from support.reference_geometry import SMALL_CAMERA

FORMATS_DIRECTORY = PROJECT_ROOT / "tests/data/formats"
VIDEO = "c1_synthetic_t1_v1"
OPTIONS = ["--size", 24, "--fov", 110, "--workers", 1]
parametrize_format_version = pytest.mark.parametrize(
    "version", sorted(directory.name for directory in FORMATS_DIRECTORY.iterdir())
)


def get_verdicts(root):
    return [result.verdict for result in verify(root).videos.values()]


@parametrize_format_version
def test_released_format_works_in_every_command_and_loader_unmodified(version, output_directory, tmp_path):
    shutil.copytree(FORMATS_DIRECTORY / version, output_directory)
    depth_frames = [1, 2, 3, 4] if version == "1" else [0, 1, 2, 3, 4, 5]
    assert get_verdicts(output_directory) == ["pass"]
    assert [item["frame_idx"] for item in TripletDataset(output_directory)] == [1, 2, 3, 4]
    assert [item["frame_idx"] for item in TripletDataset(output_directory, stride=2)] == [2, 3]
    assert [item["frame_idx"] for item in FrameDataset(output_directory) if item["valid"].any()] == depth_frames
    assert ClipDataset(output_directory, length=6)[0]["rgb"].shape == (6, 24, 24, 3)
    result = evaluate(output_directory, lambda rgb: np.ones((24, 24)), split="train")
    assert result["depth"]["median"]["over_frames"]["frames"] == len(depth_frames)
    if version >= "3":
        assert len(FrameDataset(output_directory).mesh(VIDEO).faces) > 1000
    run_cli("preview", output_directory, "--output", tmp_path / "page.html")
    run_cli("export", output_directory, tmp_path / "scenes", "--format", "tum")
    for directory in ("rgb", "depth"):
        assert sorted(int(path.stem) for path in tmp_path.glob(f"scenes/*/{directory}/*")) == depth_frames
    assert hash_files(output_directory) == hash_files(FORMATS_DIRECTORY / version)


@parametrize_format_version
def test_released_format_accepts_new_videos_without_its_raw_data(version, raw_template, output_directory):
    shutil.copytree(FORMATS_DIRECTORY / version, output_directory)
    summary = run_cli(raw_template, output_directory, *OPTIONS)
    assert ("resampling" in summary) == (version == "1")
    assert get_verdicts(output_directory) == ["pass"] * 4
    assert f"| `{VIDEO}` | train | 6 |" in (output_directory / "README.md").read_text()
    # Without the build state, a card of format 1 cannot be distinguished from an edited one.
    assert len(list(output_directory.glob("README.edited-*"))) == (version == "1")
    assert (
        hash_files(FORMATS_DIRECTORY / version, "data/**/*").items() < hash_files(output_directory, "data/**/*").items()
    )


def test_overwrite_resamples_only_old_videos_with_raw_data(raw_template, output_directory, tmp_path):
    shutil.copytree(FORMATS_DIRECTORY / "1", output_directory)
    run_cli(raw_template, output_directory, *OPTIONS, "--overwrite")
    assert read_manifest(output_directory)["videos"][VIDEO]["resampling"] == 1
    write_raw_videos(tmp_path / "raw", SMALL_CAMERA, frame_count=6)
    run_cli(tmp_path / "raw", output_directory, *OPTIONS, "--overwrite", "--include", VIDEO)
    assert read_manifest(output_directory)["videos"][VIDEO]["resampling"] == RESAMPLING_VERSION
    assert FrameDataset(output_directory, videos=VIDEO)[0]["has_depth"]


@pytest.mark.parametrize(
    ("content", "error_type"),
    [
        (None, NotFoundError),
        ("{", CorruptDatasetError),
        (f'{{"format": "c3vd-build", "format_version": {FORMAT_VERSION}}}', CorruptDatasetError),
        (f'{{"format": "c3vd-build", "format_version": {FORMAT_VERSION + 1}}}', UnsupportedFormatError),
    ],
)
def test_read_manifest_raises_specific_error_with_hint(tmp_path, content, error_type):
    if content is not None:
        (tmp_path / "manifest.json").write_text(content)
    with pytest.raises(error_type) as raised:
        migrations.read_manifest(tmp_path)
    assert str(tmp_path) in raised.value.message
    assert raised.value.hint


def test_suffixed_video_of_older_manifest_gains_marks_and_its_card_is_not_backed_up(create_batch, output_directory):
    name = "c1_sigmoid1_t4_v3_s1"
    build_dataset(create_batch(name), output_directory)
    fields = read_manifest(output_directory)
    fields["videos"][name] |= {"shape": None, "misaligned": False, "debris": False}
    (output_directory / "manifest.json").write_text(json.dumps(fields))
    (output_directory / "README.md").write_bytes(_render_text("card-0.3.0.md", msgspec.convert(fields, Manifest)))
    shutil.rmtree(output_directory / ".c3vd-build")

    build_dataset(create_batch("c1_cecum_t1_v1"), output_directory)
    entry = read_manifest(output_directory)["videos"][name]
    assert (entry["shape"], entry["misaligned"], entry["debris"]) == ("c1_sigmoid1", True, True)
    assert [path.name for path in output_directory.glob("README*")] == ["README.md"]
    assert "c1_sigmoid1_t4_v3" in verify(output_directory).missing
