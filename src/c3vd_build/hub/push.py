"""The `push` function: run every check, then upload and commit the files."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from c3vd_build.errors import CorruptDatasetError, RemoteError, format_option
from c3vd_build.hub.client import CommitOperation, HubClient, RepoSnapshot
from c3vd_build.hub.plan import UploadPlan, plan_upload
from c3vd_build.storage.directory import DatasetDirectory
from c3vd_build.storage.manifest import CARD_FILE, MANIFEST_FILE, Manifest, StoredFile
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.utils.text import format_byte_size, quote_path
from c3vd_build.utils.types import ProgressCallback, ignore_progress
from c3vd_build.verification.integrity import find_integrity_problems

_FREE_PRIVATE_QUOTA_BYTES = 100e9
_QUOTA_WARNING_FRACTION = 0.8
_MAX_FILES_PER_COMMIT = 100  # the Hub's recommended maximum
_FILES_PER_UPLOAD_BATCH = 8  # a finished batch is never uploaded again
_MAX_COMMIT_ATTEMPTS = 20  # an attempt fails if the branch changes during it

_logger = logging.getLogger(__name__)

type _Change = StoredFile | str  # a file to upload, or a path to delete


@dataclass(frozen=True)
class PushReport:
    """The changes that a push makes to the repository, or would make in a dry run.

    Attributes:
        manifest: The manifest of the pushed dataset.
        url: The repository's URL.
        is_new_repo: Whether the push creates the repository.
        is_private: Whether the repository is private.
        to_send: The files that were missing from the branch, or differed there.
        to_delete: The paths to delete from the branch.
        notes: Messages on the card, the visibility and the storage quota.
    """

    manifest: Manifest
    url: str
    is_new_repo: bool
    is_private: bool
    to_send: list[StoredFile]
    to_delete: list[str]
    notes: list[str]

    @property
    def was_up_to_date(self) -> bool:
        """Whether the branch already matched the dataset."""
        return not self.to_send and not self.to_delete


def push(
    out: str | os.PathLike[str],
    repo_id: str,
    *,
    public: bool = False,
    revision: str = "main",
    overwrite: bool = False,
    prune: bool = False,
    dry_run: bool = False,
    on_start: Callable[[PushReport], None] = lambda report: None,
    check_progress: ProgressCallback = ignore_progress,
    upload_progress: ProgressCallback = ignore_progress,
) -> PushReport:
    """Upload the dataset in `out` to the Hugging Face Hub, as `repo_id`, which is USER/NAME.

    The token comes from `hf auth login` or HF_TOKEN. After an error, a second call uploads only the missing files.

    Args:
        out: The dataset's directory.
        repo_id: The dataset repository. It is created if necessary.
        public: Make a new repository public. An existing repository keeps its visibility.
        revision: The branch to update. It is created if necessary.
        overwrite: Replace a branch that has different settings, more frames, or no readable dataset.
        prune: Delete the videos that the branch has and `out` does not.
        dry_run: Run every check, and change nothing.
        on_start: Called with the report before the first upload.
        check_progress: Called with the number of local bytes verified and the total.
        upload_progress: Called with the number of bytes uploaded and the total.

    Returns:
        The changes that were made, or would be made in a dry run.

    Raises:
        BadSettings: `repo_id` is not of the form USER/NAME.
        CorruptDatasetError: A file in `out` is missing or does not match the manifest.
        OutputConflictError: The push would lose data on the branch that `overwrite` and `prune` do not cover.
        RemoteError: The token is missing or lacks write access, or the Hub is unreachable or rejects a request.
    """
    root = Path(out).expanduser()
    read_manifest(root)  # fails before the lock can create files in a directory that is not a dataset
    needs_lock = os.access(root, os.W_OK) and not dry_run
    with DatasetDirectory(root).acquire_lock() if needs_lock else nullcontext():
        manifest = read_manifest(root)
        client = HubClient(repo_id)
        if problems := find_integrity_problems(root, manifest, check_progress):
            raise CorruptDatasetError(
                "\n  ".join([f"{root} failed the integrity check, so nothing was pushed:", *problems])
            )

        create_plan = partial(plan_upload, root, manifest, client, overwrite=overwrite, prune=prune)
        snapshot = client.fetch_snapshot(revision)
        plan = create_plan(snapshot)
        _check_card(client, plan)
        report = _create_report(manifest, client, plan, snapshot, public=public)
        on_start(report)

        if not dry_run:
            client.ensure_branch(revision, private=report.is_private)
            total_bytes = sum(file.bytes for file in report.to_send)
            _Uploader(client, revision, total_bytes, upload_progress).update_branch(create_plan)
    return report


class _Uploader:
    """Updates a branch atomically: in one commit, or through a pull request if there are too many files for one."""

    def __init__(self, client: HubClient, branch: str, total_bytes: int, progress: ProgressCallback) -> None:
        self._client = client
        self._branch = branch
        self._total_bytes = total_bytes
        self._progress = progress

    def update_branch(self, create_plan: Callable[[RepoSnapshot], UploadPlan]) -> None:
        """Plan each attempt from a new snapshot, so that no change is applied twice and no conflict is missed."""
        for attempt in range(1, _MAX_COMMIT_ATTEMPTS + 1):
            base = self._client.fetch_snapshot(self._branch)
            plan = create_plan(base)
            changes = _list_changes(plan, base)
            _logger.debug("Attempt %d: %d changes to branch %s", attempt, len(changes), self._branch)
            if not changes:
                return
            # An interrupted push finds its pull request by title, so the wording of both titles must not change.
            manifest_hash = hashlib.sha256(plan.in_memory_files[MANIFEST_FILE]).hexdigest()
            title = f"Update the dataset to {manifest_hash:.12}"
            if len(changes) > _MAX_FILES_PER_COMMIT:
                pull_request_title = f"{title} on {self._branch} at {base.commit_hash:.12}"
                is_committed = self._commit_through_pull_request(plan, base, changes, pull_request_title)
            else:
                is_committed = self._commit_batch(plan, base, changes, title)
            if is_committed:
                return
        raise RemoteError(
            f"Push to {self._client.repo_id} failed: branch {self._branch!r} changed during each of "
            f"{_MAX_COMMIT_ATTEMPTS} commit attempts.",
            "Push again when no one else is committing to it.",
        )

    def _commit_through_pull_request(
        self, plan: UploadPlan, base: RepoSnapshot, changes: Sequence[_Change], title: str
    ) -> bool:
        """Open or resume a pull request, complete it, and return whether it was merged.

        Each batch is committed right after its upload, because the Hub may garbage-collect unreferenced uploads.
        """
        number = self._client.find_pull_request(title)
        if number is None:
            self._commit_batch(plan, base, changes, title, as_pull_request=True)
            number = self._client.find_pull_request(title)
        if number is None:
            return False
        _logger.debug("Committing through pull request %d", number)
        previous_changes = None
        while True:
            snapshot = self._client.fetch_snapshot(f"refs/pr/{number}")
            remaining_changes = _list_changes(plan, snapshot)
            if not remaining_changes:
                return self._client.merge_pull_request(number, base)
            if remaining_changes == previous_changes:
                url = f"{self._client.repo_url}/discussions/{number}"
                raise RemoteError(f"Pull request {url} is unchanged after a commit to it.")
            previous_changes = remaining_changes
            self._commit_batch(plan, snapshot, remaining_changes, title)

    def _commit_batch(
        self,
        plan: UploadPlan,
        parent: RepoSnapshot,
        changes: Sequence[_Change],
        title: str,
        *,
        as_pull_request: bool = False,
    ) -> bool:
        """Upload and commit as many of `changes` as fit in one commit. Return the result of `create_commit`."""
        remaining_bytes = sum(change.bytes for change in changes if isinstance(change, StoredFile))
        uploaded_bytes = max(0, self._total_bytes - remaining_bytes)
        batch = changes[:_MAX_FILES_PER_COMMIT]
        additions = [_create_addition(plan, change) for change in batch if isinstance(change, StoredFile)]
        deletions = [CommitOperationDelete(change) for change in batch if isinstance(change, str)]
        for upload_batch in batched(additions, _FILES_PER_UPLOAD_BATCH, strict=False):
            self._progress(uploaded_bytes, self._total_bytes)
            self._client.upload_files(upload_batch, self._branch)
            uploaded_bytes += sum(addition.upload_info.size for addition in upload_batch)
        self._progress(uploaded_bytes, self._total_bytes)
        _logger.debug("Committing %d additions and %d deletions to %s", len(additions), len(deletions), parent.revision)
        operations: list[CommitOperation] = [*additions, *deletions]
        return self._client.create_commit(parent, operations, title, as_pull_request=as_pull_request)


def _check_card(client: HubClient, plan: UploadPlan) -> None:
    card = plan.in_memory_files.get(CARD_FILE)
    if card is not None and (messages := client.validate_card(card)):
        summary = f"The Hub rejected the dataset card {plan.root / CARD_FILE}, so nothing was pushed:"
        hint = f"To change the license, run: c3vd-build EMPTY_DIRECTORY {quote_path(plan.root)} --license ID"
        raise RemoteError("\n  ".join([summary, *messages]), hint)


def _create_report(
    manifest: Manifest, client: HubClient, plan: UploadPlan, snapshot: RepoSnapshot, *, public: bool
) -> PushReport:
    is_private = client.is_private if client.repo_exists else not public
    notes = list(plan.notes)
    if public and is_private:
        option = format_option("public", True)
        notes.append(f"{option} applies only to a new repository. Change the visibility in its settings on the Hub.")
    dataset_bytes = sum(file.bytes for file in manifest.files)
    if is_private and dataset_bytes > _QUOTA_WARNING_FRACTION * _FREE_PRIVATE_QUOTA_BYTES:
        quota = format_byte_size(_FREE_PRIVATE_QUOTA_BYTES)
        notes.append(f"A free account has {quota} of private storage; this dataset may exceed it.")
    return PushReport(
        manifest=manifest,
        url=client.repo_url,
        is_new_repo=not client.repo_exists,
        is_private=is_private,
        to_send=plan.list_uploads(snapshot),
        to_delete=plan.list_deletions(snapshot),
        notes=notes,
    )


def _list_changes(plan: UploadPlan, snapshot: RepoSnapshot) -> list[_Change]:
    return [*plan.list_uploads(snapshot), *plan.list_deletions(snapshot)]


def _create_addition(plan: UploadPlan, file: StoredFile) -> CommitOperationAdd:
    content = plan.in_memory_files.get(file.path)
    addition = CommitOperationAdd(file.path, plan.root / file.path if content is None else content)
    addition.upload_info.sha256 = bytes.fromhex(file.sha256)  # already verified, so avoid hashing the file again
    return addition
