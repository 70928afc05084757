"""The regeneration job, from a directory or the fake archive to the fake Hub."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

import regenerate
from c3vd_build.synthetic import writer
from fakes.archive import FakeArchive
from fakes.hub import REPO_ID
from support.commands import CLI_COMMAND, run_cli, run_subprocess
from support.constants import PROJECT_ROOT, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_linux
from support.files import stat_files, zip_directory
from support.reference_geometry import SMALL_CAMERA

READ_BACK_PROGRAM = """
import re, sys, datasets, huggingface_hub, c3vd_build
datasets.config.USE_PARQUET_EXPORT = False
card = open(huggingface_hub.hf_hub_download(sys.argv[1], "README.md", repo_type="dataset")).read()
exec(re.search(r"```python\\n(.*?)```", card, re.DOTALL)[1])
splits = datasets.load_dataset(sys.argv[1], streaming=True)
print({name: [(r["sequence"], r["frame_idx"], r["depth"].size) for r in rows] for name, rows in splits.items()})
print("items:", [item["frame_idx"] for item in c3vd_build.TripletDataset(sys.argv[1], "test", stride=4)])
"""


@pytest.fixture
def commands(monkeypatch):
    """The (name, has_token) of each command that the script runs. The commands run in this process."""
    calls = []

    def call(argv, env):
        assert argv[:3] == CLI_COMMAND
        calls.append((argv[3], "HF_TOKEN" in env))
        print(run_cli(*argv[3:]))
        return 0

    monkeypatch.setattr(regenerate, "subprocess", SimpleNamespace(call=call))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # no workers, unless a command asks for them
    return calls


def test_check_requires_identical_bytes_from_two_demo_builds(commands, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(writer, "write_raw_videos", partial(writer.write_raw_videos, fisheye=SMALL_CAMERA))
    regenerate.main(["check", str(tmp_path / "same")])
    assert re.search(r"the same 1\d files.*3 passed", capsys.readouterr().out, re.DOTALL)
    assert (tmp_path / "same/two-workers/preview.html").exists()

    def build_different_bytes(command, out, *options):
        shutil.copytree(tmp_path / "same/one-worker", out)
        (out / "assets/sample.png").write_text(out.name)

    monkeypatch.setattr(regenerate, "run_cli", build_different_bytes)
    with pytest.raises(SystemExit, match=r"differ in: assets/sample\.png$"):
        regenerate.main(["check", str(tmp_path / "different")])


def test_round_trip_from_archive_to_hub(fake_hub, commands, raw_template, tmp_path, output_directory):
    for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
        zip_directory(raw_template / name, tmp_path / f"served/registered_videos/{name}.zip")
    shutil.copy(raw_template / "camera_intrinsics.txt", tmp_path / "served")
    (tmp_path / "small.toml").write_text("size = 64")
    with FakeArchive(tmp_path / "served") as archive:
        regenerate.main(
            ["build", str(output_directory), f"--config={tmp_path}/small.toml", "--include=", "--server", archive.url]
        )
    assert commands == [("build", False), ("verify", False), ("preview", False)]
    run_subprocess(
        "push", output_directory, REPO_ID, command=[sys.executable, regenerate.__file__], env=fake_hub.get_environment()
    )
    output = run_subprocess(
        "-c", READ_BACK_PROGRAM, REPO_ID, command=[sys.executable], env=fake_hub.get_environment(), cwd=tmp_path
    )
    videos = {"train": TRAIN_VIDEO, "val": VAL_VIDEO, "test": TEST_VIDEO}
    assert str({split: [(name, n, (64, 64)) for n in range(1, 9)] for split, name in videos.items()}) in output
    assert "items: [4, 5]" in output
    assert (output_directory / "preview.html").exists() and "preview.html" not in fake_hub.get_files()


@pytest.fixture
def run_workflow(fake_hub, commands, raw_template, tmp_path, monkeypatch):
    """A function that runs the workflow's steps as bash expands them, and returns a failing step's message."""
    shutil.copytree(raw_template, tmp_path / "c3vd/raw")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(PROJECT_ROOT))
    monkeypatch.chdir(PROJECT_ROOT)
    definition = yaml.safe_load((PROJECT_ROOT / ".github/workflows/regenerate.yml").read_text())
    declared = definition[True]["workflow_dispatch"]["inputs"]  # YAML reads the key `on` as true
    job = definition["jobs"]["release"]

    def run_job(**inputs):
        values = {name: field.get("default", "") for name, field in declared.items()} | {"repo_id": REPO_ID} | inputs

        def expand_expression(expression):
            name, flag = re.fullmatch(r"inputs\.(\w+)(?: && '(.*)' \|\| '')?", expression[1]).groups()
            return (flag or values[name]) if values[name] else ""

        environment = os.environ | {
            name: re.sub(r"\$\{\{ (.*?) }}", expand_expression, value) for name, value in job["env"].items()
        }
        for step in (step["run"] for step in job["steps"] if "name" in step):
            echo = step.replace("python scripts/regenerate.py", r"printf '%s\n'")
            try:
                regenerate.main(subprocess.check_output(["bash", "-ec", echo], env=environment, text=True).splitlines())
            except SystemExit as failure:
                return str(failure)
        return None

    return run_job


@requires_linux
def test_workflow_succeeds_with_defaults_and_keeps_stored_settings(fake_hub, run_workflow, tmp_path):
    out = tmp_path / "c3vd/datasets" / REPO_ID
    (tmp_path / "small.toml").write_text("size = 64")
    assert run_workflow(config=str(tmp_path / "small.toml"), include=TRAIN_VIDEO) is None
    assert run_workflow(include="*") is None
    assert run_workflow() is None
    assert fake_hub.read_file("manifest.json") == (out / "manifest.json").read_bytes()
    shards = stat_files(out, "data/train/**/*")
    assert run_workflow(include=TRAIN_VIDEO, prune=True) is None
    assert stat_files(out, "data/**/*") == shards and not [path for path in fake_hub.get_files() if VAL_VIDEO in path]


@requires_linux
def test_workflow_preflight_fails_before_building(
    fake_hub, run_workflow, commands, dataset_template, tmp_path, monkeypatch
):
    fake_hub.token_role = "read"
    assert "token" in run_workflow()
    fake_hub.token_role = "write"
    fake_hub.commit_files({"notes.txt": b"mine"})
    assert "notes.txt" in run_workflow()
    fake_hub.commit_dataset(dataset_template)
    assert "size: 64x64 -> 512x512" in run_workflow()
    assert "[splits] test: " in run_workflow(config="colon-holdout")
    assert VAL_VIDEO in run_workflow(include=TRAIN_VIDEO, overwrite=True)
    assert "GITHUB_WORKSPACE" in run_workflow(datasets="regenerated")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "1.0 kB" in run_workflow(overwrite=True)
    assert not commands and not (tmp_path / "c3vd/datasets").exists()
