"""Planning of a push: the files to upload and delete, and the conflicts, by the same rules as a local build."""

import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from huggingface_hub.hf_api import RepoFile
from msgspec.structs import replace

from c3vd_build.catalog.modalities import MODALITIES
from c3vd_build.config.options import DatasetSettings
from c3vd_build.config.splits import SplitPatterns, remove_private_patterns
from c3vd_build.errors import C3VDError, OutputConflictError, format_option
from c3vd_build.hub.client import HubClient, RepoSnapshot
from c3vd_build.storage import dataset_card
from c3vd_build.storage.diff import describe_data_losses, describe_settings_changes, describe_video_changes
from c3vd_build.storage.manifest import (
    CARD_FILE,
    MANIFEST_FILE,
    ROWS_DIRECTORY,
    Manifest,
    StoredFile,
    create_file_entry,
)
from c3vd_build.storage.migrations import decode_manifest, fill_frame_lists
from c3vd_build.utils.text import format_list, quote_path

_HUB_GENERATED_FILES = {".gitattributes"}
_MAX_LISTED_DIFFERENCES = 20
_MAX_LISTED_FILES = 8
_SHA1_HEX_LENGTH = 40

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteBranch:
    """The dataset and the other files on a branch of a repository."""

    repo_id: str
    name: str
    card: bytes | None
    manifest_bytes: bytes | None
    manifest: Manifest | None  # None if `manifest_bytes` is missing, or this release cannot decode it
    tracked_files: set[str]  # listed in the manifest; a push deletes no others
    untracked_files: list[str]

    @classmethod
    def from_snapshot(cls, client: HubClient, snapshot: RepoSnapshot) -> Self:
        manifest_bytes = client.read_file(snapshot, MANIFEST_FILE)
        manifest = None
        if manifest_bytes:
            try:
                manifest = decode_manifest(manifest_bytes, MANIFEST_FILE)
            except C3VDError as error:
                _logger.debug("Treating every file of %s as untracked: %s", client.repo_id, error.message)
        tracked_files = {file.path for file in manifest.files} if manifest else set()
        return cls(
            repo_id=client.repo_id,
            name=snapshot.revision,
            card=client.read_file(snapshot, CARD_FILE),
            manifest_bytes=manifest_bytes,
            manifest=manifest,
            tracked_files=tracked_files,
            untracked_files=sorted(snapshot.files.keys() - tracked_files - _HUB_GENERATED_FILES),
        )


@dataclass(frozen=True)
class DatasetOutline:
    """The properties of a local dataset that are known before it is built."""

    root: Path
    settings: DatasetSettings
    splits: SplitPatterns
    videos: Collection[str]
    excluded: Collection[str]  # the videos that the user removed explicitly


@dataclass(frozen=True)
class UploadPlan:
    """The files that a branch must have after a push, and those that it must not have."""

    root: Path
    files: list[StoredFile]
    in_memory_files: Mapping[str, bytes]  # content by path, for the files that are not uploaded from under `root`
    obsolete_paths: list[str]
    notes: list[str]

    def list_uploads(self, snapshot: RepoSnapshot) -> list[StoredFile]:
        """Return the files that are missing from `snapshot`, or differ there."""
        return [file for file in self.files if not self._is_identical(file, snapshot.files.get(file.path))]

    def list_deletions(self, snapshot: RepoSnapshot) -> list[str]:
        return [path for path in self.obsolete_paths if path in snapshot.files]

    def _is_identical(self, file: StoredFile, remote_file: RepoFile | None) -> bool:
        if remote_file is None or remote_file.size != file.bytes:
            return False
        if remote_file.lfs:
            return remote_file.lfs.sha256 == file.sha256
        if remote_file.xet_hash and file.path not in self.in_memory_files:
            return _compute_xet_hash(self.root, file) == remote_file.xet_hash
        content = self.in_memory_files.get(file.path) or (self.root / file.path).read_bytes()
        hash_function = hashlib.sha1 if len(remote_file.blob_id) == _SHA1_HEX_LENGTH else hashlib.sha256
        git_blob = b"blob %d\0%b" % (len(content), content)
        return hash_function(git_blob).hexdigest() == remote_file.blob_id


def plan_upload(
    root: Path, manifest: Manifest, client: HubClient, snapshot: RepoSnapshot, *, overwrite: bool, prune: bool
) -> UploadPlan:
    """Plan the push of the dataset in `root` onto `snapshot`.

    Raise OutputConflictError if it would lose data that `overwrite` and `prune` do not permit it to.
    """
    branch = RemoteBranch.from_snapshot(client, snapshot)
    _check_dataset(branch, root, manifest, overwrite=overwrite, prune=prune)
    cards, notes = _plan_cards(branch, root, manifest, overwrite=overwrite)
    in_memory_files = {MANIFEST_FILE: (root / MANIFEST_FILE).read_bytes(), **cards}
    files = [*manifest.files, *(create_file_entry(path, content) for path, content in in_memory_files.items())]
    obsolete_paths = sorted(branch.tracked_files - {file.path for file in files})
    return UploadPlan(root, files, in_memory_files, obsolete_paths, notes)


def check_outline(branch: RemoteBranch, outline: DatasetOutline, *, overwrite: bool, prune: bool) -> None:
    """Raise OutputConflictError if no dataset with `outline` could be pushed, before hours are spent building it."""
    differences = _describe_outline_differences(branch, outline)
    _reject_conflicts(_describe_conflicts(branch, outline, differences, overwrite=overwrite, prune=prune))


def _check_dataset(branch: RemoteBranch, root: Path, manifest: Manifest, *, overwrite: bool, prune: bool) -> None:
    _check_no_private_patterns(root, manifest)
    outline = DatasetOutline(root, manifest.settings, manifest.split_patterns, manifest.videos, manifest.excluded)
    differences = _describe_outline_differences(branch, outline)
    if not differences:
        differences = _describe_content_differences(branch, root, manifest)
    conflict_lines = _describe_conflicts(branch, outline, differences, overwrite=overwrite, prune=prune)
    _reject_conflicts(conflict_lines + _describe_untracked_shards(branch, manifest))


def _check_no_private_patterns(root: Path, manifest: Manifest) -> None:
    """A manifest from release 0.3.0 or earlier lists every split pattern, and one may name a private video."""
    ranges_by_video = {name: video.parts for name, video in manifest.videos.items()}
    public_splits = remove_private_patterns(manifest.split_patterns, ranges_by_video)
    private_patterns = [
        pattern
        for split, patterns in manifest.split_patterns.items()
        for pattern in patterns
        if pattern not in public_splits.get(split, [])
    ]
    if private_patterns:
        raise OutputConflictError(
            f"Nothing was pushed, because the manifest and card of {root} name videos that the dataset does not "
            f"contain: {format_list(private_patterns)}.",
            f"To move those patterns to the private build state, run: c3vd-build EMPTY_DIRECTORY {quote_path(root)}",
        )


def _describe_outline_differences(branch: RemoteBranch, outline: DatasetOutline) -> list[str]:
    if branch.manifest:
        # The other patterns appear and disappear with their videos, whose splits are compared one by one.
        remote_manifest = replace(
            branch.manifest, split_patterns=remove_private_patterns(branch.manifest.split_patterns, {})
        )
        return describe_settings_changes(remote_manifest, outline.settings, remove_private_patterns(outline.splits, {}))
    if branch.untracked_files:
        file_list = format_list(branch.untracked_files, _MAX_LISTED_FILES)
        return [f"the branch has no dataset that this release of c3vd-build can read, and contains {file_list}"]
    return []


def _describe_content_differences(branch: RemoteBranch, root: Path, manifest: Manifest) -> list[str]:
    lines = []
    remote_videos = branch.manifest.videos if branch.manifest else {}
    for name in sorted(remote_videos.keys() & manifest.videos.keys()):
        remote_entry = remote_videos[name]
        local_entry = fill_frame_lists(manifest.videos[name], manifest.settings.stride, root.joinpath)
        local_frames = {modality: local_entry.get_stored_frames(modality) for modality in MODALITIES}
        lines += describe_video_changes(name, remote_entry, local_entry)
        lines += [f"{name} would lose {loss}" for loss in describe_data_losses(remote_entry, local_entry, local_frames)]
    local_paths = {file.path for file in manifest.files}
    if overwritten_paths := sorted(local_paths.intersection(branch.untracked_files)):
        file_list = format_list(overwritten_paths, _MAX_LISTED_FILES)
        lines.append(f"files that c3vd-build did not write would be replaced: {file_list}")
    return lines


def _describe_conflicts(
    branch: RemoteBranch, outline: DatasetOutline, differences: Sequence[str], *, overwrite: bool, prune: bool
) -> list[str]:
    """Return the lines that describe each conflict, each followed by its own fix."""
    lines = []
    if differences and not overwrite:
        lines.append(f"{branch.repo_id} differs from {outline.root} (remote -> local):")
        lines += [f"  {difference}" for difference in differences[:_MAX_LISTED_DIFFERENCES]]
        lines.append(f"Pass {format_option('overwrite', True)} to replace the remote dataset.")
    if not prune:
        lines += _describe_remote_only_videos(branch, outline)
    return lines


def _describe_remote_only_videos(branch: RemoteBranch, outline: DatasetOutline) -> list[str]:
    remote_videos = branch.manifest.videos if branch.manifest else {}
    remote_only_names = [name for name in remote_videos if name not in outline.videos]
    removed_names = [name for name in remote_only_names if name in outline.excluded]
    unmerged_names = [name for name in remote_only_names if name not in outline.excluded]
    prune_option = format_option("prune", True)
    lines = []
    if unmerged_names:
        source = f"hf://datasets/{branch.repo_id}"
        if branch.name != "main":
            source += f"@{branch.name}"
        lines += [
            f"{branch.repo_id} has videos that {outline.root} does not: {format_list(unmerged_names)}.",
            "Merge them into the local dataset, and push again:",
            f"  c3vd-build {source} {quote_path(outline.root)}",
            f"To delete them from the repository instead, pass {prune_option}.",
        ]
    if removed_names:
        lines += [
            f"{branch.repo_id} still has videos that were removed from {outline.root}: {format_list(removed_names)}.",
            f"{'After the merge, pass' if unmerged_names else 'Pass'} {prune_option} to delete them remotely too.",
        ]
    return lines


def _describe_untracked_shards(branch: RemoteBranch, manifest: Manifest) -> list[str]:
    """Describe untracked Parquet files that the card's patterns would load. No option makes a push delete them."""
    split_directories = tuple(f"{ROWS_DIRECTORY}/{split}/" for split in manifest.splits)
    remaining_paths = sorted(set(branch.untracked_files) - {file.path for file in manifest.files})
    shard_paths = [path for path in remaining_paths if path.startswith(split_directories) and path.endswith(".parquet")]
    if not shard_paths:
        return []
    return [
        f"{branch.repo_id} has Parquet files that c3vd-build did not write, and that would break loading: "
        f"{format_list(shard_paths, _MAX_LISTED_FILES)}. Delete them on the Hub."
    ]


def _reject_conflicts(lines: list[str]) -> None:
    if lines:
        hint = f"Or push to another repository, or to another branch with {format_option('revision')}."
        raise OutputConflictError("\n".join(lines), f"{hint} Nothing was changed.")


def _plan_cards(
    branch: RemoteBranch, root: Path, manifest: Manifest, *, overwrite: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Return the cards to upload, by path, and notes for the user. A card edited on the Hub is kept or backed up."""
    local_card = (root / CARD_FILE).read_bytes()
    has_local_edits = not dataset_card.is_unedited(local_card, manifest)
    reference_card = dataset_card.adapt_for_repo(local_card, branch.repo_id)
    new_card = reference_card
    if not has_local_edits:  # it may have an earlier release's wording, or name the repository that it was cloned from
        new_card = dataset_card.adapt_for_repo(dataset_card.render_card(manifest), branch.repo_id)
    if branch.card is None or dataset_card.is_unedited_on_hub(branch.card, reference_card):
        return {CARD_FILE: new_card}, []
    is_same_dataset = branch.manifest_bytes == (root / MANIFEST_FILE).read_bytes()
    has_overriding_edits = overwrite and has_local_edits
    if is_same_dataset and not has_overriding_edits:
        return {}, [f"{CARD_FILE} was edited on the Hub, so it is left unchanged."]
    backup_name = dataset_card.get_backup_name(branch.card)
    note = f"{CARD_FILE} on the Hub may contain manual edits, so it is backed up as {backup_name}."
    return {CARD_FILE: new_card, backup_name: branch.card}, [note]


@cache
def _compute_xet_hash(root: Path, file: StoredFile) -> str:
    import hf_xet  # not available on every platform

    return str(hf_xet.hash_files([str(root / file.path)])[0].hash)
