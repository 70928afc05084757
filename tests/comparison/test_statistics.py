"""Confidence intervals, paired tests and ranking."""

import re

import numpy as np
import pytest
from scipy import stats

from c3vd_build import compare
from c3vd_build.comparison import statistics
from c3vd_build.evaluation import result as result_types
from c3vd_build.evaluation.result import SurfaceScores
from support.commands import run_cli
from support.comparison_results import ERRORS, SIGNATURE, create_result, list_best_methods, parse_csv, save_result


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_intervals_and_p_values_approximate_t_test():
    other_errors = ERRORS - [0.02, 0.01, -0.01, 0.03, 0.0, 0.02, 0.01, -0.005]
    save_result("a.json", create_result(abs_rel=ERRORS))
    save_result("b.json", create_result(abs_rel=other_errors), "utf-16")  # as PowerShell's > does
    save_result("same.json", create_result(abs_rel=ERRORS), "utf-8-sig")
    text = compare("a.json", "b.json", "same.json").format("csv")
    assert text.startswith("method,table,metric,mean,low,high,p\na,depth.median,abs_rel,")
    output = run_cli("compare", "a.json", "b.json", "same.json", "--format", "csv")
    assert text in output and SIGNATURE in output
    a, b, same = parse_csv(text)
    assert float(b["mean"]) == pytest.approx(other_errors.mean())
    assert (float(b["low"]), float(b["high"])) == pytest.approx(
        stats.ttest_1samp(other_errors, 0).confidence_interval(), abs=0.004
    )
    assert float(b["p"]) == pytest.approx(stats.ttest_rel(ERRORS, other_errors).pvalue, abs=0.02)
    assert (a["p"], same["p"]) == ("", "1.0")


@pytest.mark.parametrize(
    "shapes", [range(5), range(10), np.repeat(range(6), [2, 3, 2, 3, 2, 3]), [0] * 8 + [1, 2, 3, 4, 5]]
)
def test_interval_coverage_and_false_positive_rate_are_nominal(shapes, monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLE_COUNT", 299)
    rng, shapes = np.random.default_rng(0), list(shapes)
    is_covered, is_significant = [], []
    for _ in range(400):
        a, b = rng.gamma(12, 0.01, (2, 10))[:, shapes] + rng.normal(0, 0.005, (2, len(shapes)))
        results = {
            "a": create_result(abs_rel=a.tolist(), shapes=shapes),
            "b": create_result(abs_rel=b.tolist(), shapes=shapes),
        }
        estimate = compare(results).tables["depth.median"].rows["b"]["abs_rel"]
        is_covered.append(estimate.low < 0.12 < estimate.high)
        is_significant.append(estimate.p < 0.05)
    assert 0.925 <= np.mean(is_covered) <= 0.985 and 0.01 <= np.mean(is_significant) <= 0.07


def test_few_videos_omit_intervals_and_few_shapes_add_note():
    table = compare({"a": create_result(abs_rel=[0.1] * 4), "b": create_result(abs_rel=[0.2] * 4)}).tables[
        "depth.median"
    ]
    estimate = table.rows["b"]["abs_rel"]
    assert (estimate.low, estimate.high, estimate.p) == (None, None, None)
    assert "4 videos" in table.notes[0]
    table = compare({"a": create_result(delta1=[1, 1, 1, 1, 0.5], shapes=[0, 0, 1, 1, 2])}).tables["depth.median"]
    estimate = table.rows["a"]["delta1"]
    assert 0 < estimate.low < 0.7 and estimate.high == 1 and "3 shapes" in table.notes[0]


def test_each_metric_is_ranked_in_correct_direction():
    types = (result_types.DepthScores, result_types.PoseScores, SurfaceScores)
    metrics = [metric for scores in types for metric in scores.__annotations__]
    results = {
        name: create_result(**{metric: [1 if metric == "tracked" else value] for metric in metrics})
        for name, value in (("less", 0.1), ("more", 0.9))
    }
    table = compare(results).tables["depth.median"]
    assert set(metrics) - set(table.metrics) == {"frames", "scale", "scored"}
    for metric in set(table.metrics) - {"tracked"}:
        is_error = metric.endswith("degrees") or any(word in metric for word in ("_mm", "_rel", "log", "temporal"))
        assert list_best_methods(table, metric) == ["less" if is_error else "more"], metric


def test_method_with_untracked_frames_or_videos_is_not_best():
    results = {
        "keyframes": create_result("pose", ate_mm=[0.1] * 6, ate_all_mm=[3] * 6, tracked=[0.1] * 6),
        "gives up": create_result(
            "pose", ate_mm=[None, *[0.2] * 5], ate_all_mm=[np.nan, *[0.2] * 5], tracked=[0, *[1] * 5]
        ),
        "steady": create_result("pose", ate_mm=[1] * 6, ate_all_mm=[1] * 6, tracked=[1] * 6),
    }
    table = compare(results).tables["pose"]
    assert list(table.rows) == ["steady", "keyframes", "gives up"] and table.metrics[0] == "ate_all_mm"
    assert [list_best_methods(table, metric) for metric in table.metrics] == [["steady"], [], ["steady"]]
    assert table.rows["gives up"]["ate_mm"].mean == pytest.approx(0.2) and table.rows["steady"]["ate_mm"].p < 0.001
    assert re.search(r"ate_all_mm, ate_mm\b.*\b5\b.*gives up", table.notes[-1])
