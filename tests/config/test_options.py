"""The CLI, `build`, the default config and the docs agree on the options and their defaults."""

import re
import tomllib

import msgspec
import pytest

from c3vd_build.cli.main import main
from c3vd_build.config.options import DEFAULT_STRIDE, DEFAULTS, Options, Settings
from support.commands import run_cli
from support.constants import PROJECT_ROOT

FIELDS = set(Settings.__struct_fields__)
DOCUMENTED_DEFAULTS = {
    key: getattr(DEFAULTS, key) for key in ("layout", "view", "size", "fov", "source_fps", "shard_rows")
}
DOCUMENTED_DEFAULTS["stride"] = DEFAULT_STRIDE


def test_cli_and_build_accept_every_setting():
    assert FIELDS - {param.name for param in main.commands["build"].params} == {"splits", "evaluate"}
    assert FIELDS - Options.__optional_keys__ == {"evaluate"}


def test_default_config_equals_defaults():
    settings = msgspec.convert(tomllib.loads((PROJECT_ROOT / "configs/default.toml").read_text()), Settings)
    assert settings == msgspec.structs.replace(DEFAULTS, stride=DEFAULT_STRIDE)


@pytest.mark.parametrize("key", DOCUMENTED_DEFAULTS)
def test_help_and_docs_state_default(key):
    flag = f"--{key.replace('_', '-')}"
    help_text = " ".join(run_cli("build", "--help").split())
    assert re.search(rf"{flag} .*?\[default: (.*?)\]", help_text)[1] == str(DOCUMENTED_DEFAULTS[key])
    page = (PROJECT_ROOT / "docs/commands.md").read_text()
    assert re.search(rf"^\| `{flag} .*?` \| (.*?) \|", page, re.MULTILINE)[1] == str(DOCUMENTED_DEFAULTS[key])
