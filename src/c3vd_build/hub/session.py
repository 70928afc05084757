"""A temporary override of the HTTP session that huggingface_hub shares with the entire process.

huggingface_hub takes no session argument, and its public API can neither read the session factory nor replace the
session without closing it. Restoring both therefore requires the globals of its private `_http` module.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx2
from huggingface_hub import get_session
from huggingface_hub.utils import _http

type ResponseHook = Callable[[httpx2.Response], None]

# Concurrent pushes share one override, which the first installs and the last removes.
_override_lock = threading.Lock()
_override_stack = ExitStack()
_override_user_count = 0


@contextmanager
def override_session(timeout_s: float, response_hook: ResponseHook) -> Iterator[None]:
    """Make huggingface_hub use a copy of its session, with `timeout_s` and `response_hook`.

    The original session is never modified or closed, and it is restored on exit, together with its factory.
    """
    global _override_user_count
    with _override_lock:
        if _override_user_count == 0:
            session = _copy_session(get_session(), timeout_s, response_hook)
            _override_stack.enter_context(_install_session(session))
        _override_user_count += 1
    try:
        yield
    finally:
        with _override_lock:
            _override_user_count -= 1
            if _override_user_count == 0:
                _override_stack.close()


def _copy_session(original: httpx2.Client, timeout_s: float, response_hook: ResponseHook) -> httpx2.Client:
    """Return a shallow copy, which keeps the caller's proxies, certificates, headers and connection pool."""

    def set_missing_timeout(request: httpx2.Request) -> None:
        # Some huggingface_hub methods pass timeout=None, which overrides the session's timeout.
        if request.extensions["timeout"]["read"] is None:
            request.extensions["timeout"] = httpx2.Timeout(timeout_s).as_dict()

    session = copy.copy(original)
    session.timeout = timeout_s
    session.event_hooks = {
        "request": [set_missing_timeout, *original.event_hooks["request"]],
        "response": [*original.event_hooks["response"], response_hook],
    }
    session.cookies = original.cookies  # the setter copies the cookie jar
    # huggingface_hub closes its session after a connection error, but the transport belongs to `original`.
    session.close = lambda: None  # type: ignore[method-assign]
    return session


@contextmanager
def _install_session(session: httpx2.Client) -> Iterator[None]:
    original_session = _http._GLOBAL_CLIENT
    original_factory = _http._GLOBAL_CLIENT_FACTORY
    try:
        _http._GLOBAL_CLIENT_FACTORY = lambda: session  # called when huggingface_hub replaces its session
        _http._GLOBAL_CLIENT = session
        yield
    finally:
        with _http._CLIENT_LOCK:
            _http._GLOBAL_CLIENT_FACTORY = original_factory
            _http._GLOBAL_CLIENT = original_session
