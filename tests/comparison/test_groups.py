"""Comparing methods on one group of videos."""

import pytest

from c3vd_build import compare
from c3vd_build.errors import BadSettings
from support.commands import run_cli
from support.comparison_results import ERRORS, SIGNATURE, create_result, save_result

FAST_VIDEOS = [
    *("c1_ascending_t3_v1", "c1_cecum_t1_v3", "c1_rectum_t3_v1", "c1_sigmoid1_t1_v1", "c2_cecum_t1_v1"),
    "c2_cecum_t1_v2_s1",
]
VIDEOS = [*FAST_VIDEOS, "c1_cecum_t4_v1", "private"]


def create_named_result(table, videos, **metrics):
    """Create a result without `groups`, whose rows are those of `videos`. Each metric has a value for all `VIDEOS`."""
    result = create_result(table, **{metric: values.tolist() for metric, values in metrics.items()})
    scores = result["depth"]["median"] if table == "depth.median" else result[table]
    rows = dict(zip(VIDEOS, scores["videos"].values(), strict=True))
    scores["videos"] = {video: rows[video] for video in videos}
    return result


@pytest.mark.parametrize(("table", "metric"), [("depth.median", "abs_rel"), ("pose", "ate_mm"), ("surface", "f_1mm")])
@pytest.mark.parametrize(
    ("group", "videos"),
    [("fast", FAST_VIDEOS), ("debris", ["c1_cecum_t1_v3"]), ("clean", [VIDEOS[0], *VIDEOS[2:]])],
)
def test_group_equals_results_with_only_its_videos(table, metric, group, videos):
    def create_results(videos):
        errors = {"a": ERRORS, "b": ERRORS[::-1]}
        return {name: create_named_result(table, videos, **{metric: values}) for name, values in errors.items()}

    actual = compare(create_results(VIDEOS), group=group).tables[table]
    assert actual.rows == compare(create_results(videos)).tables[table].rows
    assert actual.signature == f"{SIGNATURE} | group:{group}"


def test_output_names_the_group_and_the_omitted_tables(tmp_path):
    result = create_named_result("depth.median", VIDEOS, abs_rel=ERRORS)
    pose_result = create_named_result("pose", ["private"], ate_mm=ERRORS)
    result |= {"pose": pose_result["pose"], "signatures": result["signatures"] | pose_result["signatures"]}
    output = run_cli("compare", save_result(tmp_path / "a.json", result), "--group", "tag:fast", "--format", "latex")
    assert "6 videos of the group fast" in output and "{tab:c3vd-depth-median-fast}" in output
    assert "No video of pose" in output and "ATE" not in output


@pytest.mark.parametrize(("group", "message"), [("quick", "(?s)Unknown.*polyp"), ("polyp", "(?s)no video.*fast")])
def test_unknown_or_empty_group_lists_the_choices(group, message):
    with pytest.raises(BadSettings, match=message):
        compare({"a": create_named_result("pose", VIDEOS, ate_mm=ERRORS)}, group=group)
