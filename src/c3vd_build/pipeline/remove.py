"""Removing videos from a dataset."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from c3vd_build.catalog import videos
from c3vd_build.catalog.tags import validate_tag_patterns
from c3vd_build.config.loader import merge_configs
from c3vd_build.errors import NotFoundError, OutputConflictError, ResourceError
from c3vd_build.pipeline.changes import format_license_change, log_decisions
from c3vd_build.pipeline.commit import DatasetCommitter
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.selection import Action, Decision, Reason, Selection, get_stored_settings, is_known_pattern
from c3vd_build.storage.directory import DatasetDirectory, DatasetSnapshot, is_disk_full
from c3vd_build.storage.manifest import Manifest
from c3vd_build.storage.migrations import read_manifest
from c3vd_build.utils.file_status import is_file
from c3vd_build.utils.text import format_byte_size, format_count, format_list

_logger = logging.getLogger(__name__)


def remove_videos(out: str | os.PathLike[str], patterns: Sequence[str]) -> list[str]:
    """Delete the videos of `out` that match `patterns`, and record the patterns as exclusions. Return summary lines."""
    validate_tag_patterns(patterns)
    directory = DatasetDirectory(Path(out).expanduser().absolute())
    if not directory.has_backup_manifest():
        read_manifest(directory.root)  # fail before locking creates files in a directory that is not a dataset
    with directory.translate_disk_full(), directory.acquire_lock():
        directory.validate_contents()
        snapshot = DatasetSnapshot.from_directory(directory)
        manifest = snapshot.manifest or read_manifest(directory.root)
        for pattern in patterns:
            if not is_known_pattern(pattern, manifest, snapshot.state):
                raise NotFoundError(
                    f"{pattern} matches no video of {out}, which contains: {format_list(manifest.videos)}."
                )
        to_remove = [name for name in manifest.videos if videos.parse_video_name(name).matches_own_name(patterns)]
        if len(to_remove) == len(manifest.videos):
            raise OutputConflictError(
                f"Removing {format_list(patterns)} would leave {out} empty, so nothing was removed.",
                "To remove every video, delete the directory.",
            )

        settings = (
            merge_configs(None, {"exclude": list(map(videos.anchor_pattern, patterns))})
            .merge_with_stored(get_stored_settings(manifest, snapshot.state))
            .settings
        )
        plan = Plan(Selection(snapshot, settings, to_remove=to_remove))
        kept = [name for name in manifest.videos if name not in to_remove]
        log_decisions(plan, dict.fromkeys(to_remove, Decision(Action.DROP, Reason.REMOVED)))
        log_decisions(plan, dict.fromkeys(kept, Decision(Action.KEEP, Reason.NOT_MATCHED)))
        committer = DatasetCommitter(snapshot)
        try:
            committer.commit_videos(plan, added=[], dropped=to_remove)
        except OSError as error:
            if not is_disk_full(error):
                raise
            _free_disk_space(directory, manifest, to_remove)
            if not directory.has_pending_journal():  # otherwise, releasing the lock completes the commit
                committer = DatasetCommitter(snapshot)
                committer.commit_videos(plan, added=[], dropped=to_remove)
    suffixed_names = [name for name in kept if videos.parse_video_name(name).matches(patterns)]
    incomplete_names = sorted(snapshot.incomplete_videos.intersection(kept))
    return [
        f"Removed {format_count(len(to_remove), 'video')}: {', '.join(to_remove)}."
        if to_remove
        else "Already removed.",
        *([f"Kept, because their names have a suffix: {format_list(suffixed_names)}."] if suffixed_names else []),
        f"Later builds exclude {format_list(patterns)}, until --include names a video again.",
        *format_license_change(manifest.license, read_manifest(directory.root).license),
        *([f"Incomplete: {format_list(incomplete_names)}. `verify` lists the files."] if incomplete_names else []),
        *committer.notes,
    ]


def _free_disk_space(directory: DatasetDirectory, manifest: Manifest, video_names: list[str]) -> None:
    """Delete the files of `video_names` ahead of the commit, unless it would not fit even then.

    A kill before the commit leaves only these videos incomplete, and the same command then completes the removal.
    """
    required_bytes = directory.estimate_commit_bytes(manifest)
    device = directory.work_directory.stat().st_dev
    paths = [directory.root / file.path for name in video_names for file in manifest.videos[name].files]
    statuses = {path: path.lstat() for path in paths if is_file(path)}
    # Deleting a hard link, which a derived dataset shares, or a file on another disk frees nothing here.
    sizes = {
        path: status.st_size for path, status in statuses.items() if (status.st_nlink, status.st_dev) == (1, device)
    }
    if sum(sizes.values()) < required_bytes:
        raise ResourceError(
            f"The disk of {directory.root} is full, and removing these videos frees too little of it "
            "to write the new manifest. Their files may be hard links that another dataset shares.",
            f"Free {format_byte_size(required_bytes)} and run the command again, or remove more videos at once.",
        )
    _logger.debug("The disk is full; deleting files of %s before the commit", video_names)
    for path in sizes:
        path.unlink()
