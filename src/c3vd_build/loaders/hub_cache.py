"""On-demand download of a Hub dataset's files into the huggingface_hub cache.

huggingface_hub and httpx2 are imported on use, because they are slow to import and a local dataset needs neither.
"""

import errno
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from c3vd_build.errors import (
    BadSettings,
    C3VDError,
    CorruptDatasetError,
    NotFoundError,
    RemoteError,
    ResourceError,
    format_option,
)
from c3vd_build.storage.manifest import MANIFEST_FILE
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.utils.executors import map_in_threads
from c3vd_build.utils.file_status import exists, is_directory

_logger = logging.getLogger(__name__)

_MAX_CONNECTIONS = 8
_DEFAULT_BRANCH = "main"
_REVISIONS_DIRECTORY = ".c3vd-build"  # in a repository's cache: an empty file COMMIT/REVISION for each resolution
_WRITE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_REPO_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class HubLocation(NamedTuple):
    """A dataset repository, and its branch, tag or commit. A `revision` of None is the default branch."""

    repo_id: str
    revision: str | None


def parse_hub_location(path_or_repo_id: str | os.PathLike[str], revision: str | None = None) -> HubLocation | None:
    """Parse USER/NAME or hf://datasets/USER/NAME[@REVISION]. Return None for a local path, which takes no `revision`.

    If USER is a local directory, USER/NAME is a path, so that a mistyped one is not sent to the Hub.
    """
    if isinstance(path_or_repo_id, str):
        if path_or_repo_id.startswith("hf:"):
            return _parse_hub_url(path_or_repo_id, revision)
        has_repo_id_format = _REPO_ID_PATTERN.fullmatch(path_or_repo_id) is not None
        if has_repo_id_format and (revision is not None or not is_directory(Path(path_or_repo_id).parent)):
            return HubLocation(path_or_repo_id, revision)
    if revision is not None:
        raise BadSettings(
            f"{format_option('revision', revision)} requires a Hub dataset (USER/NAME), "
            f"but {os.fspath(path_or_repo_id)} is a local path."
        )
    return None


def _parse_hub_url(url: str, revision: str | None) -> HubLocation:
    from huggingface_hub import parse_hf_uri
    from huggingface_hub.errors import HfUriError

    hint = "Use hf://datasets/USER/NAME or hf://datasets/USER/NAME@REVISION, with %2F for a slash in a branch name."
    try:
        uri = parse_hf_uri(url)
    except HfUriError as error:
        raise BadSettings(f"{url} is not a valid Hub dataset URL.", hint) from error
    if uri.type != "dataset":
        raise BadSettings(f"{url} names a {uri.type}, expected a dataset.", hint)
    if uri.path_in_repo:
        raise BadSettings(f"{url} names the path {uri.path_in_repo!r} in {uri.id}, expected the entire dataset.", hint)
    if revision is not None and uri.revision not in (None, revision):
        raise BadSettings(
            f"{format_option('revision', revision)} conflicts with the revision in {url}.", "Set only one of them."
        )
    return HubLocation(uri.id, uri.revision or revision)


class HubCache:
    """The cached snapshot of one commit of a Hub dataset.

    Every file comes from the manifest's commit, regardless of later pushes. An instance can be pickled, and many
    processes can fetch through it concurrently. File paths are relative to `root`, whose name is the commit hash.

    Attributes:
        is_fallback: Whether `root` is an earlier commit of the revision, because the Hub is unreachable and the
            latest known commit has no cached manifest. `load_dataset` moves a cached branch without downloading one.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import constants
        from huggingface_hub.errors import LocalEntryNotFoundError
        from huggingface_hub.file_download import repo_folder_name

        self.repo_id = repo_id
        self._revision = revision or _DEFAULT_BRANCH
        self.is_fallback = False
        try:
            self.root = self._download_file(MANIFEST_FILE, revision).parent
        except RemoteError as error:
            if not isinstance(error.__cause__, LocalEntryNotFoundError):
                raise
            repo_directory = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="dataset"))
            snapshots = _list_revision_snapshots(repo_directory / "snapshots", self._revision)
            if not snapshots:
                raise
            self.root = snapshots[0]
            self.is_fallback = True
        else:
            _record_revision(self.root, self._revision)
        _logger.debug("Resolved revision %r of %s to commit %s", revision, repo_id, self.root.name)

    def fetch(self, paths: Sequence[str]) -> None:
        """Download those of `paths` that are not cached."""
        list(self.download_files([path for path in paths if not self.is_cached(path)]))

    def download_files(self, paths: Sequence[str]) -> Iterator[Path]:
        """Download `paths` concurrently, and yield the local path of each."""
        return map_in_threads(partial(self._download_file, revision=self.root.name), paths, _MAX_CONNECTIONS)

    def is_cached(self, path: str) -> bool:
        """Return whether `path` is under `root`, after linking it from any other snapshot that has the same file."""
        link_path = self.root / path
        if exists(link_path):
            return True
        for snapshot in self._list_other_snapshots():
            with suppress(OSError, C3VDError, KeyError):  # an unusable snapshot only costs a download
                if exists(snapshot / path) and _read_digests(snapshot)[path] == _read_digests(self.root)[path]:
                    link_path.parent.mkdir(parents=True, exist_ok=True)
                    link_path.symlink_to((snapshot / path).readlink())
                    _logger.debug("Reusing %s from cached commit %s", path, snapshot.name)
                    break
        return exists(link_path)

    def list_other_commits(self) -> list[str]:
        """Return the hashes of the revision's other cached commits, the most recently cached first."""
        snapshots = _list_revision_snapshots(self.root.parent, self._revision)
        return [snapshot.name for snapshot in snapshots if snapshot != self.root]

    def is_reachable(self) -> bool:
        """Return whether the Hub answers a request for this commit's manifest."""
        import httpx2
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self.repo_id, MANIFEST_FILE, repo_type="dataset", revision=self.root.name))
        except (OSError, httpx2.HTTPError) as error:
            _logger.debug("The Hub is unreachable: %s", type(error).__name__)  # the text may contain a signed URL
            return False
        return True

    def _list_other_snapshots(self) -> list[Path]:
        return [snapshot for snapshot in _list_snapshots(self.root.parent) if snapshot != self.root]

    def _download_file(self, path: str, revision: str | None) -> Path:
        import httpx2
        from huggingface_hub import constants, hf_hub_download
        from huggingface_hub.errors import (
            RemoteEntryNotFoundError,
            RepositoryNotFoundError,
            RevisionNotFoundError,
            XetDownloadError,
        )

        _logger.debug("Downloading %s from %s at revision %r", path, self.repo_id, revision)
        try:
            return Path(str(hf_hub_download(self.repo_id, path, repo_type="dataset", revision=revision)))
        except RevisionNotFoundError as error:
            raise NotFoundError(f"{self.repo_id} has no revision {revision!r} on the Hub.") from error
        except RemoteEntryNotFoundError as error:
            error_type: type[C3VDError] = NotFoundError if path == MANIFEST_FILE else CorruptDatasetError
            raise error_type(f"{self.repo_id} is not a complete c3vd-build dataset: {path} is missing.") from error
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError, XetDownloadError) as error:
            if isinstance(error, OSError) and error.errno in _WRITE_ERRNOS:
                raise ResourceError(
                    f"Cannot save {path} of {self.repo_id} in the Hub cache {constants.HF_HUB_CACHE} ({error}).",
                    "Set HF_HUB_CACHE to a writable directory with free space, "
                    "or set HF_HUB_OFFLINE=1 to read only what is cached.",
                ) from error
            if path != MANIFEST_FILE:
                raise RemoteError(f"Cannot download {path} from {self.repo_id} ({error}).", "Try again.") from error
            error_type = NotFoundError if isinstance(error, RepositoryNotFoundError) else RemoteError
            raise error_type(
                f"{self.repo_id} is neither a local directory ({os.path.abspath(self.repo_id)}) "
                "nor an accessible dataset on the Hub.",
                "Check the spelling. For a Hub dataset, also check the network and your access rights.",
            ) from error


def _list_snapshots(snapshots_directory: Path) -> list[Path]:
    """Return the snapshots that have a manifest, the most recently cached first."""
    manifest_paths = sorted(snapshots_directory.glob(f"*/{MANIFEST_FILE}"), key=lambda path: -path.lstat().st_mtime_ns)
    return [path.parent for path in manifest_paths]


def _list_revision_snapshots(snapshots_directory: Path, revision: str) -> list[Path]:
    """Return the snapshots to which `revision` has resolved. One without a record counts for the default branch."""
    snapshots = []
    for snapshot in _list_snapshots(snapshots_directory):
        revisions = [path.name for path in _get_records_directory(snapshot).glob("*")] or [_DEFAULT_BRANCH]
        if quote(revision, safe="") in revisions:
            snapshots.append(snapshot)
    return snapshots


def _record_revision(snapshot: Path, revision: str) -> None:
    """Record that `revision` resolved to `snapshot`. The Hub client keeps only a revision's latest commit."""
    if revision == snapshot.name:
        return
    with suppress(OSError):  # a read-only cache can still be read
        _get_records_directory(snapshot).mkdir(parents=True, exist_ok=True)
        (_get_records_directory(snapshot) / quote(revision, safe="")).touch()


def _get_records_directory(snapshot: Path) -> Path:
    return snapshot.parent.parent / _REVISIONS_DIRECTORY / snapshot.name


@lru_cache(maxsize=64)
def _read_digests(snapshot: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in the manifest of `snapshot`, by relative path."""
    return {file.path: file.sha256 for file in read_manifest(snapshot).files}
