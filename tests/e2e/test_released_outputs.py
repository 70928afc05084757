"""Compatibility with the files that release 0.3.0 wrote; see tests/data/release-0.3.0/README.md.

Field names, class names and some strings are serialized or hashed, so a rename can invalidate stored data.
These tests use only the command line, and compare no pixels that depend on the machine.
"""

import hashlib
import json
import re
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from click.testing import CliRunner

from c3vd_build.cli.main import main

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "release-0.3.0"
TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO = "c1_synthetic_t1_v1", "c1_synthetic_t4_v1", "c1_synthetic_t3_v1"
EXCLUDED_VIDEO = "c1_synthetic_t2_v1"
EXPORT_FORMATS = ["colmap", "3dgs", "nerfstudio", "tum", "endogslam"]
DATA_PATTERNS = ["data/**/*.parquet", "frames/**/*.parquet", "trajectories/*", "meshes/*"]
STATE_PATH = ".c3vd-build/state.json"
NUMBER_PATTERN = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?|-?\d+e[-+]\d+)")

# The commands that made `dataset` and `derived`, without the output directory.
BUILD_OPTIONS = [
    *("--config", "config.toml", "--size", "18", "--fov", "100", "--license", "mit", "--skip-bad"),
    *("--intrinsics", "intrinsics.txt", "--first-frame", "0", "--exclude", EXCLUDED_VIDEO, "--exclude", "private_*"),
]
DERIVE_OPTIONS = ["--layout", "frames", "--size", "16", "--include", TEST_VIDEO]


@pytest.fixture(autouse=True)
def released_outputs(tmp_path, monkeypatch):
    """Extract the recorded outputs into a new working directory."""
    with tarfile.open(DATA_DIRECTORY / "outputs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def run_cli(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_build(source, output_directory, *options):
    run_cli("build", source, output_directory, "--workers", "1", *options)


def read_json(*path_parts):
    return json.loads(Path(*path_parts).read_bytes())


def read_front_matter(directory):
    return yaml.safe_load(Path(directory, "README.md").read_text(encoding="utf-8").split("---\n")[1])


def list_files(directory, patterns=("**/*",)):
    paths = (path for pattern in patterns for path in Path(directory).glob(pattern) if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def stat_files(directory, patterns=DATA_PATTERNS):
    """Return each file's inode and modification time, which change even if it is rewritten with the same bytes."""
    statuses = {name: Path(directory, name).stat() for name in list_files(directory, patterns)}
    assert statuses
    return {name: (status.st_ino, status.st_mtime_ns) for name, status in statuses.items()}


def assert_matches(actual, expected, ignored_values=(), tolerance=1e-6, location="$"):
    """Compare JSON values. `actual` may have more keys, and keys in `ignored_values` need only be present."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), location
        for key in expected.keys() - set(ignored_values):
            assert_matches(actual[key], expected[key], ignored_values, tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, ignored_values, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 100), location
    else:
        assert actual == expected, location


def tokenize_text(path):
    """Split a text file into floats and the text between them."""
    lines = path.read_text(encoding="utf-8").splitlines()
    if path.name == "images.txt":
        lines = lines[::2]  # COLMAP's pose lines; the others depend on voxel rounding
    tokens = NUMBER_PATTERN.split("\n".join(lines))
    return [float(token) if index % 2 else token for index, token in enumerate(tokens)]


def assert_same_manifest(actual, expected):
    """Ignore what depends on pixels, and the left_out reasons that are only displayed."""
    assert actual["videos"].keys() == expected["videos"].keys()
    assert actual["left_out"].keys() == expected["left_out"].keys()
    fixed_reasons = {name: text for name, text in expected["left_out"].items() if text in ("excluded", "not included")}
    assert_matches(actual, expected | {"left_out": fixed_reasons}, ignored_values=["sha256", "bytes"])


def relocate_derived_source():
    """Point `derived` at this copy of `dataset`: a fingerprint starts with the digest of the source's absolute path."""
    encoded_path = json.dumps(str(Path("dataset").resolve()), ensure_ascii=False).encode()
    state = read_json("derived", STATE_PATH)
    content_digest = state["fingerprints"][TEST_VIDEO][32:]
    state["fingerprints"][TEST_VIDEO] = hashlib.sha256(encoded_path).hexdigest()[:32] + content_digest
    Path("derived", STATE_PATH).write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("source", "directory", "options"),
    [
        pytest.param("raw.zip", "dataset", BUILD_OPTIONS, id="raw-same-options"),
        pytest.param("raw.zip", "dataset", ["--skip-bad"], id="raw-remembered-options"),
        pytest.param("dataset", "derived", DERIVE_OPTIONS, id="derived"),
        pytest.param("dataset", "derived", [*DERIVE_OPTIONS, "--overwrite"], id="derived-overwrite"),
    ],
)
def test_rerun_rewrites_no_data_and_keeps_state(source, directory, options):
    relocate_derived_source()
    expected_files = stat_files(directory)
    expected_manifest, expected_state = read_json(directory, "manifest.json"), read_json(directory, STATE_PATH)
    Path(directory, ".c3vd-build/manifest.json").unlink()  # forces a commit, which serializes the state again

    run_build(source, directory, *options)

    assert stat_files(directory) == expected_files
    assert_same_manifest(read_json(directory, "manifest.json"), expected_manifest)
    assert_same_manifest(read_json(directory, ".c3vd-build/manifest.json"), expected_manifest)
    card_digest = hashlib.sha256(Path(directory, "README.md").read_bytes()).hexdigest()
    assert_matches(read_json(directory, STATE_PATH), expected_state | {"card_sha256": card_digest})
    assert not list_files(directory, ["README.edited-*"])


@pytest.mark.parametrize(
    ("source", "directory", "options"),
    [
        pytest.param("raw.zip", "dataset", BUILD_OPTIONS, id="triplets"),
        pytest.param("dataset", "derived", DERIVE_OPTIONS, id="derived-frames"),
    ],
)
def test_new_build_has_released_names_and_values(source, directory, options):
    relocate_derived_source()

    run_build(source, "new", *options)

    assert list_files("new", DATA_PATTERNS) == list_files(directory, DATA_PATTERNS)
    assert_same_manifest(read_json("new/manifest.json"), read_json(directory, "manifest.json"))
    assert_matches(read_json("new", STATE_PATH), read_json(directory, STATE_PATH), ignored_values=["card_sha256"])
    pixel_dependent_keys = ["description", "num_bytes", "download_size", "dataset_size"]
    assert_matches(read_front_matter("new"), read_front_matter(directory), pixel_dependent_keys)
    for name in list_files(directory, ["trajectories/*"]):
        assert_matches(tokenize_text(Path("new", name)), tokenize_text(Path(directory, name)), location=name)
    for name in list_files(directory, ["**/*.parquet"]):
        actual, expected = pq.read_table(Path("new", name)), pq.read_table(Path(directory, name))
        assert actual.schema.equals(expected.schema, check_metadata=True), name
        assert_matches(actual.to_pylist(), expected.to_pylist(), ignored_values=["bytes"], location=name)


def test_interrupted_commit_is_replayed():
    directory = Path("interrupted-commit")
    journal = read_json(directory, ".c3vd-build/journal.json")
    pending_sources = {destination: source for source, destination in journal["moves"]}
    expected_state = read_json(directory, pending_sources[STATE_PATH])
    expected_files = {name: stat for name, stat in stat_files(directory).items() if name not in journal["deletions"]}

    run_build("raw.zip", str(directory), "--skip-bad")

    assert stat_files(directory) == expected_files
    assert read_json(directory, "manifest.json")["videos"].keys() == {TRAIN_VIDEO, TEST_VIDEO}
    assert_matches(read_json(directory, STATE_PATH), expected_state, ignored_values=["card_sha256"])
    assert not list_files(directory, [".c3vd-build/journal.json", ".c3vd-build/outbox/*", "README.edited-*"])


def test_interrupted_build_reuses_staged_shard():
    (staged_shard,) = Path("interrupted-build/.c3vd-build/work").rglob("*.shard")
    link = Path("staged-shard")
    link.hardlink_to(staged_shard)

    run_build("raw.zip", "interrupted-build", "--include", EXCLUDED_VIDEO, "--skip-bad")

    assert link.samefile(f"interrupted-build/data/train/{EXCLUDED_VIDEO}/shard-00000.parquet")


@pytest.mark.parametrize("is_edited", [False, True], ids=["unedited", "edited"])
@pytest.mark.parametrize("origin", ["with-state", "without-state", "from-hub"])
def test_card_is_backed_up_only_if_edited(origin, is_edited):
    card_path = Path("dataset/README.md")
    if origin != "with-state":
        shutil.rmtree("dataset/.c3vd-build")
    if origin == "from-hub":
        shutil.copyfile("pushed-card.md", card_path)
    if is_edited:
        card_path.write_bytes(card_path.read_bytes().replace(b"\n## ", b"\nAn added paragraph.\n\n## ", 1))
    original_card = card_path.read_bytes()

    run_cli("remove", "dataset", VAL_VIDEO)

    backups = [path.read_bytes() for path in Path("dataset").glob("README.edited-*.md")]
    assert backups == ([original_card] if is_edited else [])
    assert [split["name"] for split in read_front_matter("dataset")["dataset_info"]["splits"]] == ["train", "test"]


@pytest.mark.parametrize("export_format", EXPORT_FORMATS)
def test_released_scene_is_out_of_date_and_overwrite_keeps_its_text_files(export_format):
    """The released scenes have points from held-out frames, and their view has empty pixels."""
    actual, expected = Path("new", VAL_VIDEO), Path("scenes", export_format, VAL_VIDEO)
    shutil.copytree(expected, actual)
    arguments = ["export", "dataset", "new", "--format", export_format, "--include", VAL_VIDEO]

    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "--overwrite" in result.output
    run_cli(*arguments, "--overwrite")

    expected_names = [name for name in list_files(expected) if export_format != "3dgs" or "depth" not in name]
    assert list_files(actual) == expected_names
    for name in set(expected_names) - {".c3vd-export.json", "sparse/0/points3D.txt"}:
        if name.endswith(".json"):
            assert_matches(read_json(actual, name), read_json(expected, name), location=name)
        elif name.endswith((".txt", ".yaml")):
            assert_matches(tokenize_text(actual / name), tokenize_text(expected / name), location=name)


def read_result_with_current_scoring_version():
    """Return the released result, with only the `scoring` field of its signatures updated."""
    text = (DATA_DIRECTORY / "evaluate.json").read_text(encoding="utf-8")
    return json.loads(text.replace("| scoring:1 |", "| scoring:2 |"))


def test_evaluate_json_has_released_scores_and_signatures():
    alignments = [f"--align={name}" for name in ("none", "median", "video-median", "scale-shift", "video-scale-shift")]
    metrics = [f"--metric={name}" for name in ("bands", "boundary", "temporal")]

    output = run_cli("evaluate", "dataset", "predictions", "--json", *alignments, *metrics)

    expected = read_result_with_current_scoring_version()
    # Release 0.3.0 aligned each frame by itself for the temporal metric.
    for alignment in ("median", "scale-shift"):
        tables = expected["depth"][alignment], expected["depth"][f"video-{alignment}"]
        rows = [[table["over_frames"], table["over_videos"], *table["videos"].values()] for table in tables]
        for row, video_row in zip(*rows, strict=True):
            row["temporal"] = video_row["temporal"]
    # Release 0.3.0 aligned rotation_degrees by positions.
    assert_matches(json.loads(output), expected, ignored_values=["notes", "rotation_degrees"], tolerance=1e-3)


def test_compare_reads_released_result():
    for name in ("released.json", "other.json"):
        shutil.copyfile(DATA_DIRECTORY / "evaluate.json", name)

    output = run_cli("compare", "released.json", "other.json", "--format", "csv")

    for metric in ("abs_rel", "ate_mm", "chamfer_mm"):
        rows = [line for line in output.splitlines() if metric in line.split(",")]
        assert any("released" in row for row in rows), output
        assert any("other" in row for row in rows), output


def test_released_result_differs_only_in_scoring_version():
    Path("current.json").write_text(run_cli("evaluate", "dataset", "predictions", "--json"))

    result = CliRunner().invoke(main, ["compare", str(DATA_DIRECTORY / "evaluate.json"), "current.json"])

    assert result.exit_code == 1 and set(re.findall(r"`([\w-]+)`", result.stderr)) == {"scoring"}


def test_verify_json_has_released_keys_and_values():
    actual = json.loads(run_cli("verify", "dataset", "--json"))

    assert_matches(actual, read_json(DATA_DIRECTORY, "verify.json"), ignored_values=["reason"], tolerance=1e-2)
