"""`--verbose` and warnings."""

import json
import logging
import os
import re
import shutil
import sys
from collections import defaultdict

import pytest
from click.testing import CliRunner

from c3vd_build.cli.main import main
from c3vd_build.verification.verify import verify
from support.commands import build_dataset, run_cli, run_subprocess
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO

ALL_VIDEOS = (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO)

# Runs the CLI with a `remove` that only logs. A subprocess has none of pytest's log handlers.
LOGGING_SCRIPT = r"""
import logging
import c3vd_build.pipeline.remove
from c3vd_build.cli.main import main
def log_records(out, patterns):
    logging.getLogger("c3vd_build.example").warning("warning record %s", "\x1b[2J")
    logging.getLogger("c3vd_build.example").debug("debug record %s", "\x1b[2J")
    logging.getLogger("other_library").debug("unrelated record")
    return []
c3vd_build.pipeline.remove.remove_videos = log_records
main()
"""


def parse_decisions(output):
    """Return each video's logged decisions in order, such as {name: ["build (new)"]}."""
    decisions = defaultdict(list)
    for name, decision in re.findall(r"DEBUG \S+ (\S+): ((?:build|skip|keep|drop) \(\w+\))", output):
        decisions[name].append(decision)
    return decisions


@pytest.mark.parametrize(
    "arguments",
    ["-v RAW OUT", "RAW OUT -v", "--verbose build RAW OUT", "build --verbose RAW OUT", "-v build RAW -v OUT"],
)
def test_verbose_is_accepted_in_any_position(raw_template, output_directory, arguments):
    paths = {"RAW": raw_template, "OUT": output_directory}
    output = run_cli(*(paths.get(word, word) for word in arguments.split()), "--dry-run")
    assert parse_decisions(output) == {name: ["build (new)"] for name in ALL_VIDEOS}


@pytest.mark.parametrize(("options", "debug_count"), [([], 0), (["-v"], 1)])
def test_records_are_sanitized_and_printed_once(tmp_path, options, debug_count):
    output = run_subprocess(*options, "remove", tmp_path, "*", command=[sys.executable, "-c", LOGGING_SCRIPT])
    assert output.count("warning record ?[2J") == 1
    assert output.count("debug record ?[2J") == debug_count
    assert len(output.splitlines()) == 1 + debug_count


@pytest.mark.parametrize(("options", "exit_code"), [([], 0), (["--stride", 0], 2), (["--unknown"], 2)])
def test_logger_is_restored_after_command(raw_template, output_directory, options, exit_code):
    logger = logging.getLogger("c3vd_build")
    original_state = (logger.level, list(logger.handlers))
    build_dataset(raw_template, output_directory, "-v", "--dry-run", *options, exit_code=exit_code)
    assert (logger.level, logger.handlers) == original_state
    assert not parse_decisions(build_dataset(raw_template, output_directory, "--dry-run"))


def test_verbose_leaves_json_output_valid(dataset_template, monkeypatch):
    def log_and_verify(*arguments, **options):
        logging.getLogger("c3vd_build.example").debug("debug record")
        return verify(*arguments, **options)

    monkeypatch.setattr("c3vd_build.verification.verify.verify", log_and_verify)
    result = CliRunner().invoke(main, ["-v", "verify", str(dataset_template), "--json"], catch_exceptions=False)
    assert set(json.loads(result.stdout)["videos"]) == set(ALL_VIDEOS)
    assert "debug record" in result.stderr


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_new_dataset_logs_one_decision_per_video(raw_directory, output_directory, options):
    for name in ("c1_full_t1_v1", "holiday"):
        shutil.copytree(raw_directory / TRAIN_VIDEO, raw_directory / name)
    (raw_directory / TEST_VIDEO / "pose.txt").write_text("corrupt")
    output = build_dataset(raw_directory, output_directory, "-v", "--exclude", VAL_VIDEO, *options, exit_code=1)
    assert parse_decisions(output) == {
        TRAIN_VIDEO: ["build (new)"],
        VAL_VIDEO: ["skip (excluded)"],
        TEST_VIDEO: ["skip (bad_input)"],
        "c1_full_t1_v1": ["skip (needs_include)"],
        "holiday": ["skip (no_split)"],
    }
    assert re.search(r"skip \(bad_input\): .*pose\.txt", output)


def test_build_without_usable_video_logs_decisions(raw_template, output_directory):
    output = build_dataset(raw_template, output_directory, "-v", "--stride", 50, exit_code=1)
    assert parse_decisions(output) == {name: ["skip (no_rows)"] for name in ALL_VIDEOS}


@pytest.mark.parametrize(
    ("options", "expected"), [([], "keep (not_in_source)"), (["--prune"], "drop (pruned)")], ids=["keep", "prune"]
)
def test_update_logs_one_decision_per_video(raw_directory, built_dataset, options, expected):
    os.utime(raw_directory / TRAIN_VIDEO / "rgb/0004.png", (0, 0))
    shutil.rmtree(raw_directory / TEST_VIDEO)
    assert parse_decisions(build_dataset(raw_directory, built_dataset, "-v", *options)) == {
        TRAIN_VIDEO: ["build (source_changed)"],
        VAL_VIDEO: ["keep (up_to_date)"],
        TEST_VIDEO: [expected],
    }


def test_changed_settings_are_logged(raw_directory, built_dataset):
    output = build_dataset(raw_directory, built_dataset, "-v", "--stride", 2, "--overwrite", "--dry-run")
    assert parse_decisions(output) == {name: ["build (settings_changed)"] for name in ALL_VIDEOS}


def test_failure_during_run_logs_revised_decision(raw_directory, output_directory):
    image_path = raw_directory / TRAIN_VIDEO / "occlusions/0004_occlusion.png"
    image_path.write_bytes(image_path.read_bytes()[:-30])
    output = build_dataset(raw_directory, output_directory, "-v", exit_code=1)
    assert parse_decisions(output)[TRAIN_VIDEO] == ["build (new)", "skip (bad_input)"]
    assert re.search(rf"skip \(bad_input\): .*{image_path.name}", output)


@pytest.mark.parametrize(
    ("options", "exit_code", "expected"), [([], 1, "keep (bad_input)"), (["--skip-bad"], 0, "keep (would_lose_data)")]
)
def test_failed_rebuild_logs_that_video_is_kept(raw_directory, built_dataset, options, exit_code, expected):
    image_path = raw_directory / TRAIN_VIDEO / "occlusions/0004_occlusion.png"
    image_path.write_bytes(image_path.read_bytes()[:-30])
    output = build_dataset(raw_directory, built_dataset, "-v", *options, exit_code=exit_code)
    assert parse_decisions(output)[TRAIN_VIDEO] == ["build (source_changed)", expected]


def test_canceled_drop_is_logged(raw_directory, built_dataset):
    shutil.rmtree(raw_directory / TEST_VIDEO)
    (raw_directory / "rest.zip").write_text("truncated")
    output = build_dataset(raw_directory, built_dataset, "-v", "--prune")
    assert parse_decisions(output)[TEST_VIDEO] == ["drop (pruned)", "keep (drop_canceled)"]


def test_remove_logs_one_decision_per_video(raw_directory, built_dataset):
    assert parse_decisions(run_cli("remove", built_dataset, VAL_VIDEO, "-v")) == {
        TRAIN_VIDEO: ["keep (not_matched)"],
        VAL_VIDEO: ["drop (removed)"],
        TEST_VIDEO: ["keep (not_matched)"],
    }
    assert parse_decisions(build_dataset(raw_directory, built_dataset, "-v"))[VAL_VIDEO] == ["skip (excluded_earlier)"]
