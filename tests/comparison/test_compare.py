"""Loading results, and selecting the comparable tables."""

import errno
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from c3vd_build import FrameDataset, compare, evaluate
from c3vd_build.cli.main import main
from c3vd_build.errors import (
    BadSettings,
    NotComparableError,
)
from support.commands import run_cli
from support.comparison_results import SIGNATURE, create_result, list_best_methods, save_result


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def merge_results(first, second):
    return first | second | {"signatures": first["signatures"] | second["signatures"]}


def test_compare_accepts_evaluate_results_and_their_files(dataset_template):
    def predict_constant(rgb):
        return np.ones(rgb.shape[:2])

    results = {
        "flat": evaluate(dataset_template, predict_constant, align=["median", "scale-shift"]),
        "shading": evaluate(dataset_template, lambda rgb: 1 / (1 + rgb.mean(axis=2)), align="median"),
    }
    files = [save_result(f"{name}.json", result) for name, result in results.items()]
    assert compare(files) == compare(results)
    expected = {name: result["depth"]["median"]["over_videos"]["abs_rel"] for name, result in results.items()}
    table = compare(files).tables["depth.median"]
    assert {name: row["abs_rel"].mean for name, row in table.rows.items()} == expected
    assert list_best_methods(table, "abs_rel") == list_best_methods(table, "delta1") == ["shading"]
    assert results["flat"]["signatures"]["depth"]["median"] in run_cli("compare", *files, "--format", "markdown")
    with pytest.raises(NotComparableError, match=r"`split`.*val"):
        compare(results | {"other": evaluate(dataset_template, predict_constant, split="val", align="median")})


def test_tables_with_different_signatures_are_not_comparable():
    small_signature = SIGNATURE.replace("512x512", "64x64")
    depth, other_depth, pose = (
        create_result(abs_rel=[0.1]),
        create_result(signature=small_signature, abs_rel=[0.1]),
        create_result("pose", ate_mm=[1]),
    )
    files = [save_result(f"{name}.json", result) for name, result in (("odd", other_depth), ("a", depth), ("b", depth))]
    output = run_cli("compare", *files, exit_code=1)
    assert re.search("64x64.*odd.*512x512.*a, b", output)
    assert re.findall(r"`(\w+)`", output) == ["size"]

    save_result("a.json", merge_results(depth, pose))
    save_result("odd.json", merge_results(other_depth, pose))
    output = run_cli("compare", "a.json", "odd.json")
    comparison = compare("a.json", "odd.json")
    assert list(comparison.tables) == ["pose"]
    (note,) = comparison.notes
    assert "depth.median" in note and note in output

    tables = compare({"a": depth, "b": depth, "slam": pose}).tables
    assert {name: list(table.rows) for name, table in tables.items()} == {"depth.median": ["a", "b"], "pose": ["slam"]}
    with pytest.raises(NotComparableError, match=r"slam.*pose"):
        compare({"a": depth, "slam": pose})


def test_error_names_every_set_of_comparable_methods():
    sizes = {"a": 512, "b": 64, "c": 512, "d": 64, "e": 32}
    results = {name: create_result(signature=f"size:{size}", abs_rel=[0.1]) for name, size in sizes.items()}
    with pytest.raises(NotComparableError, match=re.escape("[a, c], [b, d], [e].\n  No table of e can")):
        compare(results)


@pytest.mark.parametrize(
    ("format_name", "expected_stdout_line", "is_on_stderr"),
    [
        ("text", "Warning for b: Check *unit* now.", False),
        ("markdown", r"- Warning for b: Check \*unit\* now.", False),
        ("latex", "% Warning for b: Check *unit* now.", True),
        ("csv", None, True),
    ],
)
def test_warnings_are_repeated_by_method(format_name, expected_stdout_line, is_on_stderr):
    result = create_result(abs_rel=[0.1])  # has no `warnings`, like a result of release 0.3.0
    files = [save_result("a.json", result), save_result("b.json", result | {"warnings": ["Check *unit*\nnow."]})]
    assert compare(files).warnings == {"b": ["Check *unit*\nnow."]}

    output = CliRunner().invoke(main, ["compare", *files, "--format", format_name])
    stdout_lines = [line for line in output.stdout.splitlines() if "unit" in line]
    assert stdout_lines == ([expected_stdout_line] if expected_stdout_line else [])
    assert ("b: Check *unit* now." in output.stderr) == is_on_stderr


def test_hints_of_released_results_are_repeated_as_warnings():
    result = create_result(abs_rel=[0.1])
    notes = ["2 files were not read.", "Hint: the predictions look inverted."]
    output = run_cli("compare", save_result("a.json", result), save_result("b.json", result | {"notes": notes}))
    assert "Warning for b: the predictions look inverted." in output and "not read" not in output


def test_repeated_split_option_scores_every_split(dataset_template):
    for item in FrameDataset(dataset_template, split=["val", "test"], columns=["rgb"]):
        Path("predictions", item["sequence"]).mkdir(parents=True, exist_ok=True)
        np.save(f"predictions/{item['sequence']}/{item['frame_idx']}.npy", np.full((8, 8), 0.03))
    arguments = ["evaluate", str(dataset_template), "predictions", "--split", "val", "--split", "test", "--json"]
    result = json.loads(CliRunner().invoke(main, arguments).stdout)
    assert sorted(result["depth"]["median"]["videos"]) == sorted(os.listdir("predictions"))
    assert len(result["depth"]["median"]["videos"]) == 2


def test_method_names_and_metric_selection():
    files = [
        save_result(name, create_result(abs_rel=[1], mae_mm=[2], delta1=[0]))
        for name in ("x/r.json", "y/r.json", "x/v1.5.json")
    ]
    table = compare(files, metric=["delta1", "abs_rel"]).tables["depth.median"]
    assert list(table.rows) == ["x/r", "y/r", "v1.5"] and table.metrics == ["delta1", "abs_rel"]
    assert "'r'" in run_cli("compare", "x/r.json", "y/../x/r.json", exit_code=2)
    assert "abs_rel, mae_mm" in run_cli("compare", *files, "--metric", "absrel", exit_code=2)
    for unnamed_result in (create_result(abs_rel=[1]), [create_result(abs_rel=[1])]):
        with pytest.raises(BadSettings, match=re.escape("compare({")):
            compare(unnamed_result)


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (None, os.strerror(errno.ENOENT)),
        ("", "JSON"),
        ("Scoring: 8/8\n" + json.dumps(create_result(abs_rel=[1])), "JSON"),
        ("[1]", "`array`"),
        (json.dumps(create_result(abs_rel=["low"])), "`str`"),
        ('{"signature": "view:x", "depth": {}}', "`signatures`"),
        ('{"signatures": {}}', "--json"),
        (json.dumps(create_result(abs_rel=[1]) | {"signatures": {}}), "depth.median"),
    ],
)
def test_invalid_result_file_is_named_in_error(content, expected_text):
    if content is not None:
        Path("bad.json").write_text(content)
    output = run_cli("compare", "bad.json", exit_code=1)
    assert "bad.json" in output and expected_text in output


def test_unknown_signature_field_makes_results_not_comparable():
    newer_result = create_result(signature=f"{SIGNATURE} | filter:median", abs_rel=[0.1])
    with pytest.raises(NotComparableError, match=r"`filter`.*median") as caught:
        compare({"older": create_result(abs_rel=[0.1]), "newer": newer_result})
    assert caught.value.hint
