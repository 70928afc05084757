import csv

import pytest

from c3vd_build.catalog.videos import VideoCandidate, find_unselected_videos, list_published_videos, parse_video_name
from support.commands import build_dataset
from support.constants import REAL_DATA_DIRECTORY, requires_real_data
from support.files import read_manifest


@requires_real_data
def test_video_table_matches_published_metadata():
    with (REAL_DATA_DIRECTORY / "videos.csv").open() as file:
        expected_rows = {row["name"]: row for row in csv.DictReader(file)}
    videos = {video.name: video for video in list_published_videos()}
    assert videos.keys() == expected_rows.keys()
    for name, row in expected_rows.items():
        assert videos[name].published_frame_count == int(row["frames"])
        assert videos[name].old_name == (row["old_name"] or None)
        assert videos[name].misaligned == bool(row["misaligned"])


def test_unselected_reasons_keep_their_stored_text():
    """Manifests store these strings and builds compare them, so they are part of the format."""
    names = ["c1_cecum_t1_v1", "c1_cecum_t1_v2", "c0_cecum_t1_v1"]
    candidates = [VideoCandidate(parse_video_name(name)) for name in names]
    assert find_unselected_videos(candidates, include=[], exclude=["*_v2"]) == {
        "c1_cecum_t1_v2": "excluded",
        "c0_cecum_t1_v1": "registered video of the v1 release, taken only with --include",
    }
    assert find_unselected_videos(candidates, include=["c1_*"], exclude=[]) == {"c0_cecum_t1_v1": "not included"}


@pytest.mark.parametrize(
    ("name", "shape", "category", "debris", "misaligned"),
    [
        ("c1_sigmoid1_t4_v3_s1", "c1_sigmoid1", "registered", True, True),
        ("c1_cecum_t1_v4_part_2", "c1_cecum", "deformation", False, False),
        ("c1_cecum_t1_v1_full_size", "c1_cecum", "registered", False, False),
        ("trans_t2_c_s1", "c0_transverse", "registered", False, False),
        ("screening_t1_s1", "c0_full", "screening", False, False),
        ("my_c1_sigmoid1_t4_v3", None, "registered", False, False),
    ],
)
def test_suffixed_name_keeps_metadata_but_is_a_distinct_video(name, shape, category, debris, misaligned):
    video = parse_video_name(name)
    assert (video.shape, video.category, video.debris, video.misaligned) == (shape, category, debris, misaligned)
    assert (video.name, video.is_c3vd, video.published_frame_count, video.old_name) == (name, False, None, None)


def test_suffixed_deformation_video_needs_include_and_is_not_listed(create_batch, output_directory):
    build_dataset(create_batch("c1_cecum_t1_v1_s1", "c1_cecum_t1_v4_private"), output_directory)
    assert list(read_manifest(output_directory)["videos"]) == ["c1_cecum_t1_v1_s1"]
    assert "private" not in (output_directory / "manifest.json").read_text()
