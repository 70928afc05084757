"""The public Python API."""

import re
import subprocess
import sys

import c3vd_build
from support.commands import run_subprocess
from support.constants import TRAIN_VIDEO
from support.files import flip_bit

PROGRAM = """
import c3vd_build
from c3vd_build import FrameDataset, build, evaluate, flip, verify
{names}
depth = flip(FrameDataset("out")[0])["depth"] * 2
FrameDataset("out")[0]["depht"]  # type error
evaluate("out", "predictions")["dpeth"]  # type error
c3vd_build.FrameDatset  # type error
build("raw", "out", stride=2, size=(320, 256)).built
build("raw", "out", strid=2)  # type error
verify("out").okay  # type error
"""
SIDE_EFFECTS_PROGRAM = """
import logging, os, sys, warnings
import cv2, filelock, huggingface_hub, loky, numpy, PIL.TiffImagePlugin, pyarrow.compute, pyarrow.parquet, pandas

def get_process_state():
    root_logger = logging.getLogger()
    log_state = cv2.utils.logging.getLogLevel(), root_logger.level, list(root_logger.handlers)
    return log_state, list(warnings.filters), dict(os.environ), cv2.getNumThreads()

before = get_process_state()
import c3vd_build
for name in dir(c3vd_build):
    getattr(c3vd_build, name)
raw_directory, output_directory = sys.argv[1:]
c3vd_build.build(raw_directory, output_directory, size=32, workers=1)
assert c3vd_build.verify(output_directory).ok
c3vd_build.evaluate(output_directory, lambda rgb: 1 / (1 + rgb.mean(axis=2)), align="video-median")
assert get_process_state() == before
"""


def test_every_public_name_is_listed_and_importable():
    assert {"build", "verify", "export", "push", "Scorer", "C3VDError", "BuildFailed"} <= set(dir(c3vd_build))
    assert [getattr(c3vd_build, name).__name__ for name in dir(c3vd_build)] == dir(c3vd_build)


def test_type_checker_resolves_public_names_and_reports_typos(tmp_path):
    program = PROGRAM.format(names="\n".join(f"c3vd_build.{name}" for name in dir(c3vd_build)))
    (tmp_path / "program.py").write_text(program)
    # Runs in the repository's directory, to reuse mypy's cache.
    result = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "program.py"], capture_output=True, text=True)
    expected_lines = {
        line_number for line_number, line in enumerate(program.split("\n"), 1) if line.endswith("# type error")
    }
    assert set(map(int, re.findall(r"program.py:(\d+): error", result.stdout))) == expected_lines, result.stdout


def test_verify_returns_problems(built_dataset):
    assert c3vd_build.verify(str(built_dataset)).videos[TRAIN_VIDEO].verdict == "pass"
    flip_bit(path := next(built_dataset.glob("data/val/*/*")))
    result = c3vd_build.verify(built_dataset)
    assert not result.ok and path.name in result.problems[0]


def test_library_has_no_side_effects_on_process(raw_template, tmp_path):
    run_subprocess("-c", SIDE_EFFECTS_PROGRAM, raw_template, tmp_path / "out", command=[sys.executable])
