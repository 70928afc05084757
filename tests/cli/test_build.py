"""Argument validation of the `build` and `demo` commands."""

import pytest

from support.commands import build_dataset, run_cli
from support.files import hash_files


@pytest.mark.parametrize(
    ("options", "config", "expected_names"),
    [
        (["--size", 100000], None, ["16", "2048"]),
        (["--size", "big"], None, ["--size", "WxH"]),
        (["--fov", 180], None, ["--fov", "180"]),
        (["--fov", "wide"], None, ["--fov", "auto"]),
        (["--fov", "nan"], None, ["--fov", "nan"]),
        (["--stride", 0], None, ["--stride", "0"]),
        (["--stride", 2, "--fps", 3], None, ["stride", "fps"]),
        (["--config", "absent"], None, ["absent", "self-supervised"]),
        (["--intrinsics", "absent"], None, ["absent"]),
        ([], "strid = 2", ["stride"]),
        ([], "stride = ", ["custom.toml", "TOML"]),
        ([], 'stride = "two"', ["stride", "'two'"]),
        ([], '[splits]\n"../up" = ["*"]', ["splits", "../up", "letters"]),
        (["--license", "CC BY"], None, ["--license", "cc-by-4.0"]),
        ([], '[splits]\ntrain = ["*"]\ntest = ["*_t3_*"]', ["train", "test"]),
    ],
)
def test_invalid_setting_is_usage_error(raw_template, output_directory, tmp_path, options, config, expected_names):
    if config:
        (tmp_path / "custom.toml").write_text(config)
        options = ["--config", tmp_path / "custom.toml"]
    output = build_dataset(raw_template, output_directory, *options, exit_code=2)
    for name in expected_names:
        assert name in output
    assert "regex" not in output and not output_directory.exists()


def test_demo_rejects_directories_with_other_data(built_dataset, raw_directory, tmp_path):
    original_hashes = hash_files(tmp_path)
    assert str(built_dataset) in run_cli("demo", built_dataset, exit_code=1)
    assert str(raw_directory) in run_cli("demo", tmp_path / "new", "--raw", raw_directory, exit_code=1)
    assert "--raw" in run_cli("demo", tmp_path / "new", "--raw", tmp_path / "new/raw", exit_code=1)
    assert hash_files(tmp_path) == original_hashes
