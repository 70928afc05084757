"""Requests to one dataset repository on the Hub, with retries and error translation."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import httpx2
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_session,
    get_token,
    hf_hub_url,
    utils,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from c3vd_build.errors import BadSettings, RemoteError
from c3vd_build.hub.session import override_session
from c3vd_build.utils.retry import call_with_retry, parse_retry_after_s

type CommitOperation = CommitOperationAdd | CommitOperationDelete

_TIMEOUT_S = 120  # huggingface_hub's session has no timeout by default
_RETRY_DELAYS_S = (0.2, 1, 2, 5, 15, 30, 60, 120)
_MAX_FIRST_CONNECTION_DELAY_S = 1  # a Hub that has never responded is probably unreachable
_MIN_WARNING_DELAY_S = 5
_TRANSIENT_STATUS_CODES = (408, 412, 429, 500, 502, 503, 504)
# Xet raises the built-in errors. huggingface_hub parses a gateway's error page as JSON when it validates the card.
_TRANSIENT_ERROR_TYPES = (httpx2.TransportError, ConnectionError, TimeoutError, json.JSONDecodeError)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RepoSnapshot:
    """The files of a branch or a pull request at one commit."""

    revision: str
    commit_hash: str
    files: dict[str, RepoFile]


class HubClient:
    """A client of one dataset repository.

    The constructor validates `repo_id`, the token and its write access. It changes nothing on the Hub.
    """

    def __init__(self, repo_id: str) -> None:
        _check_repo_id(repo_id)
        if not get_token():
            raise RemoteError("No Hugging Face token was found.", "Run `hf auth login`, or set HF_TOKEN.")
        self._api = HfApi()
        self._has_connected = False
        self.repo_id = repo_id
        self.repo_url = f"{self._api.endpoint}/datasets/{repo_id}"

        user = self._call_with_retry(self._api.whoami)
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise RemoteError("The Hugging Face token is read-only.", "Log in with a token that has write access.")
        self._username = user["name"]
        self.repo_exists = self._call_with_retry(lambda: self._api.repo_exists(repo_id, repo_type="dataset"))
        self.is_private = False
        if self.repo_exists:
            self._check_write_access()
            self.is_private = bool(self._call_with_retry(lambda: self._api.dataset_info(repo_id)).private)
        elif "orgs" in user:
            _check_namespace(repo_id, [self._username, *(organization["name"] for organization in user["orgs"])])
        _logger.debug("Repository %s: exists=%s, private=%s", repo_id, self.repo_exists, self.is_private)

    def ensure_branch(self, branch: str, *, private: bool) -> None:
        """Create the repository and `branch` unless they exist. `private` applies only to a new repository."""
        if not self.repo_exists:
            _logger.debug("Creating repository %s, private=%s", self.repo_id, private)
            self._call_with_retry(
                lambda: self._api.create_repo(self.repo_id, repo_type="dataset", private=private, exist_ok=True)
            )
            self._check_write_access()
            self.repo_exists = True
        if branch != "main":
            self._call_with_retry(
                lambda: self._api.create_branch(self.repo_id, repo_type="dataset", branch=branch, exist_ok=True)
            )

    def fetch_snapshot(self, revision: str) -> RepoSnapshot:
        """List the files of `revision`.

        A missing branch gives the snapshot of main, where it would start. A missing repository gives an empty one.
        """
        if not self.repo_exists:
            return RepoSnapshot("main", "", {})
        try:
            commit_hash = self._call_with_retry(lambda: self._fetch_commit_hash(revision))
        except RevisionNotFoundError as error:
            if revision == "main":
                raise RemoteError(f"{self.repo_id} has no branch 'main'.", "Push to another repository.") from error
            _logger.debug("Revision %s does not exist; listing main instead", revision)
            return self.fetch_snapshot("main")

        def list_files() -> dict[str, RepoFile]:
            entries = self._api.list_repo_tree(self.repo_id, repo_type="dataset", revision=commit_hash, recursive=True)
            return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

        files = self._call_with_retry(list_files)
        _logger.debug("Revision %s is at commit %.12s, with %d files", revision, commit_hash, len(files))
        return RepoSnapshot(revision, commit_hash, files)

    def read_file(self, snapshot: RepoSnapshot, path: str) -> bytes | None:
        """Return the content of `path`, or None if `snapshot` has no such file."""

        def download_file() -> bytes:
            url = hf_hub_url(self.repo_id, path, repo_type="dataset", revision=snapshot.commit_hash)
            response = get_session().get(url, headers=build_hf_headers(), follow_redirects=True)
            hf_raise_for_status(response)
            return bytes(response.content)

        return self._call_with_retry(download_file) if path in snapshot.files else None

    def validate_card(self, card: bytes) -> list[str]:
        """Return the Hub's error messages for `card`. huggingface_hub validates it only after every shard's upload."""

        def request_validation() -> list[str]:
            payload = {"content": card.decode(errors="replace"), "repoType": "dataset"}
            url = f"{self._api.endpoint}/api/validate-yaml"
            response = get_session().post(url, json=payload, headers=build_hf_headers())
            if response.status_code != HTTPStatus.BAD_REQUEST:
                hf_raise_for_status(response)
                return []
            messages = [str(error.get("message")) for error in response.json().get("errors", [])]
            return messages or [response.text]

        return self._call_with_retry(request_validation)

    def upload_files(self, additions: Sequence[CommitOperationAdd], branch: str) -> None:
        """Upload the content of the large files. It stays invisible until a commit references it."""
        self._call_with_retry(
            lambda: self._api.preupload_lfs_files(
                self.repo_id, additions, repo_type="dataset", revision=branch, free_memory=False
            )
        )

    def create_commit(
        self, parent: RepoSnapshot, operations: Sequence[CommitOperation], title: str, *, as_pull_request: bool
    ) -> bool:
        """Commit `operations` on top of `parent`, or open a pull request with them.

        Return False if the response was lost or another commit came first. A new snapshot shows which.
        """

        def has_changed() -> bool:
            if as_pull_request and self._fetch_pull_request_number(title) is not None:
                return True
            return self._is_stale(parent)

        send_commit = partial(
            self._api.create_commit,
            self.repo_id,
            operations,
            commit_message=title,
            repo_type="dataset",
            revision=parent.revision,
            parent_commit=parent.commit_hash,
            create_pr=as_pull_request,
        )
        is_for_pull_request = as_pull_request or parent.revision.startswith("refs/pr/")
        return self._apply_at_most_once(send_commit, has_changed, is_for_pull_request=is_for_pull_request)

    def find_pull_request(self, title: str) -> int | None:
        """Return the number of the user's open pull request with `title`, or None."""
        return self._call_with_retry(lambda: self._fetch_pull_request_number(title), is_for_pull_request=True)

    def merge_pull_request(self, number: int, base: RepoSnapshot) -> bool:
        """Merge a pull request into `base`. Return False if the response was lost or another commit came first."""
        has_changed = partial(self._is_stale, base)
        if self._call_with_retry(has_changed):  # unlike a commit, a merge cannot specify its expected parent
            return False
        send_merge = partial(self._api.merge_pull_request, self.repo_id, number, repo_type="dataset")
        return self._apply_at_most_once(send_merge, has_changed, is_for_pull_request=True)

    def _check_write_access(self) -> None:
        self._call_with_retry(lambda: self._api.auth_check(self.repo_id, repo_type="dataset", write=True))

    def _fetch_commit_hash(self, revision: str) -> str:
        return str(self._api.dataset_info(self.repo_id, revision=revision).sha)

    def _is_stale(self, snapshot: RepoSnapshot) -> bool:
        return self._fetch_commit_hash(snapshot.revision) != snapshot.commit_hash

    def _fetch_pull_request_number(self, title: str) -> int | None:
        discussions = self._api.get_repo_discussions(
            self.repo_id, repo_type="dataset", author=self._username, discussion_status="open"
        )
        for discussion in discussions:
            if discussion.is_pull_request and discussion.title == title:
                return discussion.num
        return None

    def _apply_at_most_once(
        self, send_change: Callable[[], object], has_changed: Callable[[], bool], *, is_for_pull_request: bool
    ) -> bool:
        """Retry `send_change`, but return False once `has_changed()`: a request that timed out may have succeeded."""
        is_retry = False

        def attempt_change() -> bool:
            nonlocal is_retry
            if is_retry and has_changed():
                return False
            is_retry = True
            send_change()
            return True

        return self._call_with_retry(attempt_change, is_for_pull_request=is_for_pull_request)

    def _call_with_retry[Result](self, request: Callable[[], Result], *, is_for_pull_request: bool = False) -> Result:
        """Call `request`, retrying after transient errors. Each call gets every retry, so a long push can finish."""

        def attempt_request() -> Result:
            with override_session(_TIMEOUT_S, _log_rate_limit):
                return request()

        try:
            result = call_with_retry(attempt_request, _RETRY_DELAYS_S, self._choose_retry_delay_s)
        except RevisionNotFoundError:
            raise
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            raise _translate_error(_unwrap_http_error(error), self.repo_id, is_for_pull_request) from None
        self._has_connected = True
        return result

    def _choose_retry_delay_s(self, error: Exception, default_delay_s: float) -> float | None:
        """Return the delay before the next attempt, or None to stop retrying."""
        cause = _unwrap_http_error(error)
        if not _is_transient(cause):
            return None
        is_unreachable = isinstance(cause, httpx2.ConnectError) and not self._has_connected
        if is_unreachable and default_delay_s > _MAX_FIRST_CONNECTION_DELAY_S:
            return None
        # The error's text is not logged, because it may contain a signed URL.
        _logger.debug("Retrying after %s (HTTP status %s)", type(cause).__name__, _get_status_code(cause))
        if isinstance(cause, HfHubHTTPError) and (requested_delay_s := _parse_requested_delay_s(cause.response)):
            return requested_delay_s
        if default_delay_s >= _MIN_WARNING_DELAY_S:
            _logger.warning("A request to the Hub failed. Retrying in %.0f s.", default_delay_s)
        return default_delay_s


def _check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
        if "/" not in repo_id:
            raise HFValidationError
    except HFValidationError as error:
        raise BadSettings(f"Invalid repository ID {repo_id!r}.", "Use the form USER/NAME.") from error


def _check_namespace(repo_id: str, namespaces: list[str]) -> None:
    """Raise an error unless `repo_id` is in one of `namespaces`, the token's user and organizations."""
    if repo_id.partition("/")[0].lower() not in map(str.lower, namespaces):
        raise RemoteError(
            f"The token has no write access to {repo_id}: its namespaces are {', '.join(namespaces)}.",
            "Check the repository ID.",
        )


def _log_rate_limit(response: httpx2.Response) -> None:
    """Log a requested delay. This is a response hook because huggingface_hub also waits internally, and silently."""
    if delay_s := _parse_requested_delay_s(response):
        _logger.warning("Rate limited by the Hub. Waiting %.0f s, as requested.", delay_s)


def _parse_requested_delay_s(response: httpx2.Response) -> float | None:
    """Return the delay in the RateLimit or Retry-After header of a 429 or 503 response, or None."""
    rate_limit = utils.parse_ratelimit_headers(response.headers)  # type: ignore[attr-defined]
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS and rate_limit:
        return rate_limit.reset_in_seconds + 1  # the header is rounded down
    if response.status_code in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        return parse_retry_after_s(response.headers)
    return None


def _unwrap_http_error(error: BaseException) -> BaseException:
    """Return the HTTP error that caused `error`, or `error`. huggingface_hub wraps a failed upload in RuntimeError."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, httpx2.HTTPError):
        cause = cause.__cause__
    return cause or error


def _get_status_code(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, _TRANSIENT_ERROR_TYPES) or _get_status_code(error) in _TRANSIENT_STATUS_CODES


def _translate_error(error: BaseException, repo_id: str, is_for_pull_request: bool) -> RemoteError:
    """Return the RemoteError for a failed request. Its text never contains the token."""
    resume_hint = "Push again to resume; finished uploads are not repeated."
    if isinstance(error, httpx2.TransportError):
        return RemoteError(f"Cannot reach {constants.ENDPOINT}.", f"Check the network. {resume_hint}")
    status_code = _get_status_code(error)
    detail = (getattr(error, "server_message", None) or str(error)).strip().rstrip(".")
    if token := get_token():
        detail = detail.replace(token, "<redacted>")
    if _is_quota_error(status_code, detail):
        return RemoteError(
            f"The storage quota for {repo_id} is exhausted ({detail}).",
            "Free some storage, or make the repository public.",
        )
    if status_code == HTTPStatus.UNAUTHORIZED:
        return RemoteError(
            "The Hub rejected the token (HTTP 401).", "Run `hf auth login`, or set HF_TOKEN to a valid token."
        )
    if status_code == HTTPStatus.FORBIDDEN and is_for_pull_request:  # write access was checked earlier
        return RemoteError(
            f"The Hub rejected the pull request that a push of this many files requires (HTTP 403: {detail}). "
            f"Either pull requests are disabled in the settings of {repo_id}, or the token is fine-grained and lacks "
            "permission to open and merge them.",
            f"Enable pull requests, or grant that permission. {resume_hint}",
        )
    if status_code == HTTPStatus.FORBIDDEN:
        return RemoteError(
            f"The token has no write access to {repo_id} (HTTP 403).",
            "Check the repository ID and the token's permissions.",
        )
    return RemoteError(f"Push to {repo_id} failed ({detail}).", resume_hint)


def _is_quota_error(status_code: int | None, detail: str) -> bool:
    if status_code in (HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.INSUFFICIENT_STORAGE):
        return True
    # With any other status, or none, only the server's message identifies a quota error.
    return "quota" in detail.lower() or "storage limit" in detail.lower()
