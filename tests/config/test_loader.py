"""Merging and validation of configs and explicit options."""

import numpy as np
import pytest

import c3vd_build
from c3vd_build.config.loader import merge_configs
from c3vd_build.errors import BadSettings, OptionStyle, option_style
from support.commands import build_dataset, run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import hash_files, read_manifest, read_rows


def test_later_config_overrides_values_and_adds_exclusions(raw_template, output_directory, tmp_path):
    first_config, second_config = tmp_path / "a.toml", tmp_path / "b.toml"
    first_config.write_text(f'stride = 2\nstep = 1\nexclude = ["{VAL_VIDEO}"]')
    second_config.write_text(f'stride = 4\nexclude = ["{TEST_VIDEO}", "typo*"]')
    summary = build_dataset(raw_template, output_directory, "--config", first_config, "--config", second_config)
    assert list(read_manifest(output_directory)["videos"]) == [TRAIN_VIDEO]
    assert [(row["frame_idx"], row["frame_stride"]) for row in read_rows(output_directory)] == [(4, 4), (5, 4)]
    (override_note,) = [line for line in summary.splitlines() if str(first_config) in line]
    assert str(second_config) in override_note and "stride" in override_note
    assert "typo*" in summary


def test_build_accepts_numpy_values(raw_template, output_directory, tmp_path):
    options = {"stride": np.int64(2), "size": np.array([64, 48]), "fov": np.float32(80), "workers": np.uint8(1)}
    c3vd_build.build(raw_template, output_directory, **options)
    build_dataset(raw_template, tmp_path / "cli", "--stride", 2, "--size", "64x48", "--fov", 80)
    assert hash_files(output_directory) == hash_files(tmp_path / "cli")


def test_unknown_keyword_suggests_closest_setting(raw_template, output_directory):
    with pytest.raises(BadSettings) as raised:
        c3vd_build.build(raw_template, output_directory, strid=2)
    assert "'strid'" in raised.value.message
    assert "stride" in raised.value.hint


@pytest.mark.parametrize(("option", "value"), [("--size", 512), ("--fov", 90)])
def test_fisheye_view_rejects_size_and_fov(raw_template, output_directory, option, value):
    output = run_cli(raw_template, output_directory, "--view", "fisheye", option, value, exit_code=2)
    assert option in output and "fisheye" in output


@pytest.mark.parametrize(
    ("options", "keyword", "flag"),
    [
        ({"size": 1}, "size=", "--size"),
        ({"shard_rows": 0}, "shard_rows=", "--shard-rows"),
        ({"stride": 2, "fps": 3}, "stride=2", "--stride 2"),
        ({"view": "fisheye", "fov": 90}, "fov=", "--fov"),
        ({"config": "unknown"}, "config='unknown'", "--config unknown"),
    ],
)
def test_error_spells_option_in_style_of_caller(tmp_path, options, keyword, flag):
    for style, expected, unexpected in [(OptionStyle.KEYWORD, keyword, flag), (OptionStyle.FLAG, flag, keyword)]:
        with option_style.set(style), pytest.raises(BadSettings) as raised:
            c3vd_build.build(tmp_path / "raw", tmp_path / "out", **options)
        assert expected in str(raised.value)
        assert unexpected not in str(raised.value)


@pytest.mark.parametrize(
    ("style", "stride", "include"),
    [(OptionStyle.KEYWORD, "stride=", "include="), (OptionStyle.FLAG, "--stride", "--include")],
)
def test_origins_spell_option_in_style_of_caller(style, stride, include):
    with option_style.set(style):
        merged = merge_configs("self-supervised", {"stride": 2, "include": "c1_*"})
    (note,) = merged.override_notes
    assert stride in note and "self-supervised" in note
    assert merged.explicit_patterns == [(include, "c1_*")]


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({"layout": "clips"}, ["triplets", "frames"]),
        ({"view": 3}, ["pinhole", "fisheye"]),
        ({"fov": "wide"}, ["auto"]),
        ({"fov": 180}, ["179"]),
        ({"evaluate": {"clip_mm": [-1, 5]}}, ["evaluate.clip_mm"]),
    ],
)
def test_invalid_value_error_names_constraint(options, expected_names):
    with pytest.raises(BadSettings) as raised:
        merge_configs(None, options)
    for name in expected_names:
        assert name in raised.value.message
