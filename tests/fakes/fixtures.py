"""Fixtures for the fake Hub and the fake clock. pyproject.toml loads this module as a pytest plugin."""

import socket
import time

import pytest

from fakes.hub import TOKEN, FakeHub

_real_getaddrinfo = socket.getaddrinfo


def _resolve_loopback_only(host, *args, **kwargs):
    assert host == "127.0.0.1", f"a test resolved host {host!r}, expected only '127.0.0.1'"
    return _real_getaddrinfo(host, *args, **kwargs)


@pytest.fixture
def fake_hub(tmp_path, request, monkeypatch):
    """A running `FakeHub` that this process's Hub client uses. Pass `get_environment()` to subprocesses.

    Parametrize indirectly with True to use Xet instead of LFS.
    """
    from huggingface_hub import constants, hf_api, utils  # imported late: they read the environment on import

    with FakeHub(tmp_path / "hub", use_xet=getattr(request, "param", False)) as server:
        hf_home = server.storage_directory / "home"
        overrides = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": not server.use_xet,
            "HF_HUB_CACHE": str(hf_home / "hub"),
            "HF_TOKEN_PATH": str(hf_home / "token"),
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(socket, "getaddrinfo", _resolve_loopback_only)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        utils.close_session()
        yield server
        utils.close_session()


@pytest.fixture
def sleep_durations(monkeypatch):
    """The nonzero arguments of `time.sleep`, which is patched to advance `time.monotonic` without blocking."""
    durations_s = []
    real_monotonic = time.monotonic

    def record_sleep(duration_s):
        if duration_s:
            durations_s.append(duration_s)

    monkeypatch.setattr(time, "sleep", record_sleep)
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + sum(durations_s))
    return durations_s
