"""Retries, rate limits, timeouts and error translation of Hub requests."""

import logging
import socket
import threading
import time

import pytest

import c3vd_build
from c3vd_build.errors import RemoteError
from fakes.hub import REPO_ID, TOKEN
from support.hub_push import (
    assert_pushed_in_one_commit,
    inject_on_request,
    run_push,
)


def test_push_retries_503_and_detects_commit_with_lost_response(fake_hub, built_dataset, sleep_durations):
    fake_hub.error_injectors = [inject_on_request(1, path, lambda: 503) for path in ("/commit/", "whoami")]
    fake_hub.commit_responses_to_drop = 1
    run_push(fake_hub, built_dataset)
    assert_pushed_in_one_commit(fake_hub, built_dataset)
    assert len(fake_hub.uploaded_oids) == len(set(fake_hub.uploaded_oids))


def test_commit_is_retried_after_timeout(fake_hub, built_dataset, sleep_durations, monkeypatch):
    test_ended = threading.Event()
    fake_hub.error_injectors = [inject_on_request(1, "/commit/", lambda: test_ended.wait() and 500)]
    monkeypatch.setattr("c3vd_build.hub.client._TIMEOUT_S", 0.5)
    run_push(fake_hub, built_dataset)
    test_ended.set()
    assert_pushed_in_one_commit(fake_hub, built_dataset)


@pytest.mark.parametrize("request_number", [1, 2])
def test_card_validation_is_retried_after_502(fake_hub, built_dataset, sleep_durations, request_number):
    fake_hub.error_injectors = [inject_on_request(request_number, "validate-yaml", lambda: 502)]
    run_push(fake_hub, built_dataset)
    assert_pushed_in_one_commit(fake_hub, built_dataset)


@pytest.mark.parametrize("path_substring", ["/commit/", "objects/batch"])
def test_rate_limit_delay_is_logged_and_respected(fake_hub, built_dataset, sleep_durations, caplog, path_substring):
    request_times = []
    fake_hub.rate_limit_reset_s = 280

    def inject_rate_limit(method, path):
        if path_substring in path:
            request_times.append(time.monotonic())
            return 429 if request_times[-1] < request_times[0] + fake_hub.rate_limit_reset_s else None
        return None

    fake_hub.error_injectors = [inject_rate_limit]
    run_push(fake_hub, built_dataset)
    assert "281 s" in caplog.text
    assert request_times[1] - request_times[0] >= fake_hub.rate_limit_reset_s
    assert_pushed_in_one_commit(fake_hub, built_dataset)


def test_persistent_error_fails_after_four_minutes(fake_hub, built_dataset, sleep_durations, caplog):
    fake_hub.error_injectors = [lambda method, path: 500 if "/commit/" in path else None]
    assert REPO_ID in run_push(fake_hub, built_dataset, exit_code=1)
    assert "120 s" in caplog.text and 200 < sum(sleep_durations) < 260


def test_unreachable_hub_fails_within_seconds(fake_hub, built_dataset, sleep_durations, monkeypatch):
    with socket.socket() as bound_socket:  # bound but not listening, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        assert endpoint in run_push(fake_hub, built_dataset, exit_code=1)
    assert 0 < sum(sleep_durations) < 5


@pytest.mark.parametrize("fake_hub", [True], indirect=True)
def test_xet_errors_are_retried(fake_hub, built_dataset, sleep_durations, monkeypatch):
    from huggingface_hub import _commit_api

    upload = _commit_api._upload_xet_files
    errors = [ConnectionError("reset"), TimeoutError("timed out")]

    def fail_then_upload(**options):
        if errors:
            raise errors.pop()
        return upload(**options)

    monkeypatch.setattr(_commit_api, "_upload_xet_files", fail_then_upload)
    run_push(fake_hub, built_dataset)
    assert not errors
    assert_pushed_in_one_commit(fake_hub, built_dataset)


def test_forbidden_commit_reports_write_access(fake_hub, built_dataset):
    fake_hub.error_injectors = [inject_on_request(1, "/commit/", lambda: 403)]
    output = run_push(fake_hub, built_dataset, exit_code=1)
    assert REPO_ID in output and "403" in output and "write access" in output


def test_token_permission_and_quota_errors_are_distinct(fake_hub, built_dataset, monkeypatch):
    def push_and_get_error():
        with pytest.raises(RemoteError) as raised:
            c3vd_build.push(built_dataset, REPO_ID)
        assert raised.value.hint and TOKEN not in str(raised.value)
        return raised.value

    errors = {}
    for case, token in (("no token", ""), ("invalid token", "hf_other")):
        with monkeypatch.context() as patch:
            patch.setenv("HF_TOKEN", token)
            errors[case] = push_and_get_error()
        assert "HF_TOKEN" in errors[case].hint

    fake_hub.token_role = "read"
    errors["read-only token"] = push_and_get_error()
    fake_hub.token_role = "write"

    fake_hub.has_write_access = False
    errors["no write access"] = push_and_get_error()
    assert "403" in errors["no write access"].message
    fake_hub.has_write_access = True

    fake_hub.error_injectors = [lambda method, path: 402 if "lfs" in path else None]
    errors["quota"] = push_and_get_error()
    assert "quota" in errors["quota"].message

    assert len({error.hint for error in errors.values()}) == len(errors)
    assert not fake_hub.commit_operation_counts


def test_debug_log_reports_retry_without_token(fake_hub, built_dataset, sleep_durations, caplog):
    fake_hub.error_injectors = [inject_on_request(1, "/commit/", lambda: 503)]
    with caplog.at_level(logging.DEBUG, logger="c3vd_build"):
        c3vd_build.push(built_dataset, REPO_ID)
    assert any(record.name == "c3vd_build.hub.client" and 503 in record.args for record in caplog.records)
    assert TOKEN not in caplog.text
