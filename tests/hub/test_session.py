"""Importing and pushing leave huggingface_hub's shared session and its factory unchanged."""

import sys
from contextlib import ExitStack

import pytest

import c3vd_build
from c3vd_build.errors import RemoteError
from fakes.hub import REPO_ID
from support.commands import run_subprocess
from support.hub_push import assert_pushed_in_one_commit, inject_on_request

IMPORT_SCRIPT = """
from huggingface_hub.utils import _http

def get_state():
    session = _http.get_session()
    hooks = {event: list(hooks) for event, hooks in session.event_hooks.items()}
    return session, session.timeout, hooks, _http._GLOBAL_CLIENT_FACTORY

original_state = get_state()
from c3vd_build import push
assert get_state() == original_state
"""


@pytest.fixture
def hub_http(fake_hub):
    """huggingface_hub's `_http` module, with a custom factory and a session that was customized after its creation."""
    from huggingface_hub.utils import _http  # imported late: the library reads the environment on import

    _http.set_client_factory(lambda: _http.default_client_factory())
    session = _http.get_session()
    session.timeout = 77
    session.headers["X-Custom"] = "1"
    session.event_hooks["response"].append(lambda response: None)
    yield _http
    _http.set_client_factory(_http.default_client_factory)


def get_session_state(hub_http):
    session = hub_http.get_session()
    return {
        "session": session,
        "factory": hub_http._GLOBAL_CLIENT_FACTORY,
        "is_closed": session.is_closed,
        "timeout": session.timeout.as_dict(),
        "headers": dict(session.headers),
        "hooks": {event: list(hooks) for event, hooks in session.event_hooks.items()},
    }


def raise_keyboard_interrupt(*arguments, **keywords):
    raise KeyboardInterrupt


def test_import_leaves_session_unchanged(fake_hub):
    run_subprocess("-c", IMPORT_SCRIPT, command=[sys.executable], env=fake_hub.get_environment())


def test_push_uses_custom_session_and_leaves_it_unchanged(fake_hub, hub_http, built_dataset):
    requests = []
    hub_http.get_session().event_hooks["request"].append(requests.append)
    original_state = get_session_state(hub_http)
    c3vd_build.push(built_dataset, REPO_ID)
    assert get_session_state(hub_http) == original_state
    assert {request.headers["X-Custom"] for request in requests} == {"1"}


def test_failed_push_leaves_session_unchanged(fake_hub, hub_http, built_dataset):
    original_state = get_session_state(hub_http)
    fake_hub.error_injectors = [inject_on_request(1, "/commit/", lambda: 403)]
    with pytest.raises(RemoteError):
        c3vd_build.push(built_dataset, REPO_ID)
    assert get_session_state(hub_http) == original_state


def test_interrupted_push_leaves_session_unchanged(hub_http, built_dataset, monkeypatch):
    original_state = get_session_state(hub_http)
    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        c3vd_build.push(built_dataset, REPO_ID)
    assert get_session_state(hub_http) == original_state


def test_session_is_restored_after_library_replaces_it(fake_hub, hub_http, built_dataset, sleep_durations, monkeypatch):
    import httpx2

    read_timeouts_s = set()
    pending_errors = [httpx2.ConnectError("injected")]
    closed_sessions = []
    close_session = hub_http.close_session

    def fail_first_upload(request):
        read_timeouts_s.add(request.extensions["timeout"]["read"])
        if request.method == "PUT" and pending_errors:
            raise pending_errors.pop()

    def record_close():
        closed_sessions.append(hub_http.get_session())
        close_session()

    monkeypatch.setattr(hub_http, "close_session", record_close)
    hub_http.get_session().event_hooks["request"].append(fail_first_upload)
    original_state = get_session_state(hub_http)
    c3vd_build.push(built_dataset, REPO_ID)
    assert len(closed_sessions) == 1
    assert get_session_state(hub_http) == original_state
    assert 120 in read_timeouts_s and read_timeouts_s.isdisjoint({None, 77})
    assert hub_http.get_session().get(f"{fake_hub.url}/api/whoami-v2").status_code == 401  # still usable
    assert_pushed_in_one_commit(fake_hub, built_dataset)


def test_overlapping_overrides_restore_session_when_last_one_ends(hub_http):
    from c3vd_build.hub.session import override_session

    original_state = get_session_state(hub_http)
    with ExitStack() as first_push, ExitStack() as second_push:
        first_push.enter_context(override_session(5, lambda response: None))
        second_push.enter_context(override_session(5, lambda response: None))
        first_push.close()
        assert hub_http.get_session().timeout.read == 5
    assert get_session_state(hub_http) == original_state
