"""The examples in the docs run and give the documented results, and the docs' links and names are valid."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import generate_python_reference
from c3vd_build.cli.main import main
from c3vd_build.synthetic.colon import cast_rays, compute_camera_pose
from fakes.archive import FakeArchive
from fakes.hub import REPO_ID
from support.commands import run_cli
from support.constants import PROJECT_ROOT, TRAIN_VIDEO
from support.files import read_manifest, read_rows, zip_directory
from support.reference_geometry import decode_depth_mm

PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
DEMO_TRAIN, DEMO_TEST = "c1_synthetic_t1_v1", "c1_synthetic_t3_v1"


def read_examples(language):
    examples_by_id = {}
    for page in PAGES:
        blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        blocks = [code for code in blocks if language == "python" or re.search("^c3vd-build", code, re.MULTILINE)]
        examples_by_id |= {f"{page.stem}-{index}": code for index, code in enumerate(blocks)}
    return examples_by_id


def compute_shading_abs_rel():
    """Return abs_rel of the inverse-brightness baseline on the demo's test video, without using the package."""
    errors = []
    for row in read_rows(Path("out"), DEMO_TEST, directories=("data", "frames")):
        truth, prediction = decode_depth_mm(row["depth"]), 1 / (1 + np.mean(row.get("rgb") or row["rgb_curr"], axis=2))
        truth, prediction = truth[truth > 0], prediction[truth > 0]
        errors.append(
            np.mean(np.abs((prediction * np.median(truth) / np.median(prediction)).clip(max=100) - truth) / truth)
        )
    return np.mean(errors)


def is_shading_score(namespace, printed):
    return namespace["result"]["depth"]["median"]["over_frames"]["abs_rel"] == pytest.approx(
        compute_shading_abs_rel(), abs=1e-5
    )


def has_shading_in_bold(namespace, printed):
    return re.search(rf"shading.*textbf{{{compute_shading_abs_rel():.3f}}}", printed) and r"\begin{tabular}" in printed


def is_on_surface(namespace, printed):
    x, y, z = namespace["cloud"].T * 1000
    return np.median(np.abs(cast_rays(x, y, z, compute_camera_pose(0, 0)).depth_mm - z)) < 0.01


def is_scene_without_depth(namespace, printed):
    (scene,) = Path("splats").iterdir()
    return scene.name == DEMO_TEST and (scene / "random_points.ply").exists() and not (scene / "depths").exists()


# A predicate for each example, on its namespace and its output.
PYTHON_RESULTS = {
    "README-0": lambda n, _: (
        np.array_equal(n["rgb"], read_rows(Path("out"), DEMO_TRAIN)[0]["rgb_curr"])
        and 0.01 < np.median(n["depth_m"]) < 0.05
        and 0.0005 < np.linalg.norm(n["prev_from_curr"][:3, 3]) < 0.002
    ),
    "README-1": lambda n, _: np.array_equal(n["item"]["rgb_next"], read_rows(Path("out"), DEMO_TRAIN)[0]["rgb_next"]),
    "README-2": has_shading_in_bold,
    "comparing-0": has_shading_in_bold,
    "evaluation-0": is_shading_score,
    "evaluation-1": is_shading_score,
    "export-0": is_scene_without_depth,
    "format-0": lambda n, _: n["error"] < np.abs(n["item"]["rgb_prev"] - n["item"]["rgb_curr"].astype(int)).mean(),
    "training-0": lambda n, _: (
        (len(n["frames"]), len(n["clips"]), n["clips"][0]["rgb"].shape) == (8, 2, (3, 256, 256, 3))
        and np.linalg.norm(n["item"]["pose_curr2prev"][:3, 3]) >= 0.002
        and n["item"]["flow_prev"].any()
    ),
    "training-1": is_on_surface,
    "training-2": lambda n, _: n["item"]["depth"].shape == (256, 256) and 0.005 < n["item"]["depth"].mean() < 0.05,
}
# A predicate for each example, on its output and the files that it writes.
SHELL_RESULTS = {
    "README-0": lambda _: (
        [read_manifest(Path(name))["settings"]["view"] for name in ("master", "c3vd")] == ["fisheye", "pinhole"]
        and len(read_rows(Path("c3vd"))) == 8
    ),
    "README-1": lambda printed: "Pushed: http://127.0.0.1" in printed,
    "checks-0": lambda printed: "3 passed, 0 failed" in printed,
    "commands-0": lambda _: len(read_rows(Path("part"))) == 24 and read_rows(Path("small"))[0]["rgb"].size == (32, 32),
    "evaluation-0": lambda printed: "ate_all_mm" in printed and "ate_all_mm" in Path("report.html").read_text(),
    "export-0": lambda _: len(list(Path("scenes").glob("*_t3_*/images/*"))) == 10,
    "hub-0": lambda printed: "Pushed: http://127.0.0.1" in printed,
    "raw-data-0": lambda _: len(read_rows(Path("c3vd"))) == 8 and Path(f"zips/{TRAIN_VIDEO}.zip").exists(),
}


@pytest.mark.parametrize("example", read_examples("python"))
def test_python_examples(example, demo_directory, tmp_path, monkeypatch, capsys):
    (tmp_path / "out").symlink_to(demo_directory / "out")
    monkeypatch.chdir(tmp_path)
    code, namespace = read_examples("python")[example], {}
    exec(code, namespace)
    printed = capsys.readouterr().out
    assert PYTHON_RESULTS[example](namespace, printed), printed


@pytest.mark.parametrize("example", read_examples("sh"))
def test_shell_examples(example, raw_template, dataset_template, tmp_path, monkeypatch, fake_hub):
    downloads = tmp_path / "Downloads"
    zip_directory(raw_template / TRAIN_VIDEO, downloads / f"{TRAIN_VIDEO}.zip")
    shutil.copy(raw_template / "camera_intrinsics.txt", downloads)
    shutil.copytree(dataset_template, tmp_path / "out")
    shutil.copytree(dataset_template / "trajectories", tmp_path / "predictions")
    monkeypatch.chdir(tmp_path)
    printed = ""
    with FakeArchive(downloads) as archive:
        for line in re.findall(r"^c3vd-build (.*)", read_examples("sh")[example], re.MULTILINE):
            arguments = shlex.split(line.replace("USER/NAME", REPO_ID).replace("~", str(tmp_path)), comments=True)
            if arguments[0] == "download" or arguments[0].startswith("doi:"):
                arguments += ["--server", archive.url]
            printed += run_cli(*arguments)
    assert SHELL_RESULTS[example](printed), printed


def split_decimals(output):
    """Return a build's output without its duration and decimal numbers, and those numbers."""
    parts = re.split(r"(\d+\.\d+)", re.sub(r" in [\d.]+ s", "", output))
    return parts[::2], [float(number) for number in parts[1::2]]


def test_readme_shows_real_output_of_main_command(demo_directory, tmp_path, monkeypatch):
    readme = (PROJECT_ROOT / "README.md").read_text("utf-8")
    command, expected_output = re.search(r"```console\n\$ c3vd-build (.*?)\n(.*?)```", readme, re.DOTALL).groups()
    (tmp_path / "raw").symlink_to(demo_directory / "raw")
    monkeypatch.chdir(tmp_path)
    text, sizes_mb = split_decimals(run_cli(*shlex.split(command), "--workers", 1))
    expected_text, expected_sizes_mb = split_decimals(expected_output)
    assert text == expected_text
    assert sizes_mb == pytest.approx(expected_sizes_mb, abs=0.15)  # the rounding may differ between processors


def test_python_reference_matches_docstrings():
    assert generate_python_reference.PAGE_PATH.read_text("utf-8") == generate_python_reference.render_page()


def test_every_manifest_field_is_documented(dataset_template):
    page, fields = (PROJECT_ROOT / "docs/format.md").read_text("utf-8"), read_manifest(dataset_template)
    assert [name for name in (*fields, *fields["videos"][TRAIN_VIDEO]) if f"`{name}`" not in page] == []


def test_every_option_is_documented_and_every_link_resolves():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    options = {p.opts[0] for command in main.commands.values() for p in command.params if p.opts[0].startswith("-")}
    assert [option for option in options if option not in text] == []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page.name}: {anchor}"
