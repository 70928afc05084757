"""The difference between a plan and the output dataset: which videos to build, keep, drop and skip, and why."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from c3vd_build.catalog import videos
from c3vd_build.catalog.modalities import COLOR, LABEL_MODALITIES, MODALITIES, ImageKey
from c3vd_build.config.splits import assign_splits
from c3vd_build.errors import BadInput, C3VDError, CorruptDatasetError, OutputConflictError, format_option
from c3vd_build.pipeline.merge import check_split_moves
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.selection import Action, Decision, Reason, get_public_splits, get_stored_splits
from c3vd_build.pipeline.video_plan import VideoPlan
from c3vd_build.sources.base import SourceVideo
from c3vd_build.storage.diff import (
    describe_data_losses,
    describe_dataset_settings_changes,
    describe_settings_changes,
    describe_split_change,
    describe_video_changes,
)
from c3vd_build.storage.manifest import RESAMPLING_VERSION, VideoEntry
from c3vd_build.utils.file_status import exists
from c3vd_build.utils.text import format_list, quote_path

_logger = logging.getLogger(__name__)

_UNCHANGED_REASONS = (Reason.UP_TO_DATE, Reason.OTHER_SOURCE)
_UNUSABLE_REASONS = (Reason.NO_ROWS, Reason.BAD_INPUT)


@dataclass(frozen=True)
class Changes:
    """What a build must do to the output dataset."""

    decisions: Mapping[str, Decision]  # by name, for every video in the source or the dataset
    new_meshes: list[str]  # the videos whose mesh is to be stored, whether or not they are built
    invalid: frozenset[str]  # stored videos with other settings or invalid files; each must be built or dropped

    @property
    def to_build(self) -> list[str]:
        return [name for name, decision in self.decisions.items() if decision.action is Action.BUILD]

    @property
    def to_drop(self) -> list[str]:
        return [name for name, decision in self.decisions.items() if decision.action is Action.DROP]

    @property
    def to_compare(self) -> list[str]:
        """The videos whose stored version came from another source, and is not known to be equal."""
        return [name for name, decision in self.decisions.items() if decision.reason is Reason.NOT_COMPARED]

    @property
    def unchanged(self) -> list[str]:
        """The selected videos that need no build."""
        return [name for name, decision in self.decisions.items() if decision.reason in _UNCHANGED_REASONS]

    @property
    def kept(self) -> list[str]:
        """The stored videos that stay although they are not in the source or not selected."""
        selected_reasons = (*_UNCHANGED_REASONS, *_UNUSABLE_REASONS, Reason.WOULD_LOSE_DATA, Reason.NOT_COMPARED)
        return [
            name
            for name, decision in self.decisions.items()
            if decision.action is Action.KEEP and decision.reason not in selected_reasons
        ]

    @property
    def can_commit_incrementally(self) -> bool:
        """False if a commit before the end of the build could mix rows with different settings."""
        return not self.invalid


def compute_changes(plan: Plan) -> Changes:
    """Decide the action for every video in the source or the output dataset.

    Raises:
        OutputConflictError: The settings differ without --overwrite, or a required rebuild would lose data.
        CorruptDatasetError: A stored file is invalid, and its video can be neither built nor dropped.
    """
    outdated = _find_outdated_videos(plan)
    check_split_moves(plan)
    invalid = plan.snapshot.incomplete_videos | outdated
    decisions = {name: _decide_planned_video(plan, video, outdated) for name, video in plan.videos.items()}
    for name in plan.snapshot.videos:
        if name not in decisions:
            decisions[name] = _decide_unplanned_video(plan, name, is_invalid=name in invalid)
    for name, decision in plan.skipped.items():
        decisions.setdefault(name, decision)

    unrebuildable = [name for name in decisions if name in invalid and decisions[name].action is Action.KEEP]
    if unrebuildable:
        raise _create_unrebuildable_error(plan, unrebuildable, decisions, outdated)
    new_meshes = [name for name, video in plan.videos.items() if _has_new_mesh(plan, video)]
    return Changes(decisions, new_meshes, invalid)


def log_decisions(plan: Plan, decisions: Mapping[str, Decision]) -> None:
    """Log one line for each video, with the error message of a video that failed."""
    for name, decision in sorted(decisions.items()):
        if decision.reason is Reason.BAD_INPUT:
            decision = Decision(decision.action, decision.reason, plan.failures[name].message)
        _logger.debug("%s: %s", name, decision)


def check_data_loss(plan: Plan, video: VideoPlan) -> Decision | None:
    """Return a decision to keep the stored video if `video` lacks some of its data and --overwrite is not set."""
    stored = plan.snapshot.videos.get(video.name)
    if stored is None or plan.settings.overwrite:
        return None
    mesh = stored.mesh if video.source.mesh else plan.snapshot.get_mesh(video.name)  # a rebuild keeps the stored mesh
    usable_frames = {modality: video.source.get_usable_frames(modality) for modality in MODALITIES}
    lost = describe_data_losses(stored, replace(video.entry, mesh=mesh), usable_frames)
    return Decision(Action.KEEP, Reason.WOULD_LOSE_DATA, "; ".join(lost)) if lost else None


def confirm_drops(plan: Plan, changes: Changes, built: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the videos to drop once `built` are complete, and notes on the drops that are canceled.

    Raises:
        OutputConflictError: An invalid video was neither built nor is to be dropped.
    """
    to_drop = changes.to_drop
    if failed := sorted(changes.invalid.difference(built, to_drop)):
        errors = "".join(f"{message}\n" for message in format_failures(plan, failed))
        raise OutputConflictError(
            f"{errors}The dataset is unchanged, because these videos could not be rebuilt: {format_list(failed)}. "
            "The new shards of the other videos are kept for the next run.",
            f"Fix their input, or {_format_remove_hint(plan, failed)}",
        )
    if to_drop and not built and set(to_drop) == set(plan.snapshot.videos):
        return [], ["No video was dropped, because the dataset would be empty."]
    # An unreadable zip or directory may contain a video that seems to be absent from the source.
    is_source_incomplete = bool(plan.failures or plan.scan_errors) and not plan.settings.skip_bad
    if plan.selection.prune_unselected and is_source_incomplete and not changes.invalid.issuperset(to_drop):
        note = f"{format_option('prune', True)} is postponed until the entire source is readable."
        return [name for name in to_drop if name in changes.invalid], [note]
    return to_drop, []


def _find_outdated_videos(plan: Plan) -> frozenset[str]:
    """Return the stored videos whose rows the settings would change. Any difference requires --overwrite."""
    manifest = plan.snapshot.manifest
    if manifest is None:
        return frozenset()
    splits = plan.settings.splits
    stored_splits = get_stored_splits(manifest, plan.snapshot.state)
    compared_splits = splits
    if stored_splits != plan.snapshot.state.split_patterns:  # the private patterns are unknown without the state
        stored_splits = get_public_splits(stored_splits, manifest.videos)
        compared_splits = get_public_splits(splits, manifest.videos)
    stored_manifest = replace(manifest, split_patterns=stored_splits)
    differences = describe_settings_changes(stored_manifest, plan.dataset_settings, compared_splits)
    outdated = (
        set(manifest.videos) if describe_dataset_settings_changes(manifest.settings, plan.dataset_settings) else set()
    )
    if plan.videos and manifest.label_modalities != LABEL_MODALITIES:  # all shards must have the same columns
        new_columns = [label.column for label in LABEL_MODALITIES if label not in manifest.label_modalities]
        differences.append(f"new columns: {format_list(new_columns)}")
        outdated = set(manifest.videos)
    for name, stored in manifest.videos.items():
        entry_differences = []
        if video := plan.videos.get(name):
            # Values that pose validation has yet to determine are compared after it.
            entry_differences = describe_video_changes(
                name, stored, video.entry, undetermined_settings=video.source.undetermined_settings
            )
        elif compared_splits != stored_splits:
            entry_differences = describe_split_change(
                name, stored.parts, assign_splits(videos.parse_video_name(name), splits)
            )
        if entry_differences:
            differences += entry_differences
            outdated.add(name)
    if differences and not plan.settings.overwrite:
        raise OutputConflictError(
            f"{plan.snapshot.root} was built with different settings:"
            + "".join(f"\n  {difference}" for difference in differences[:20]),
            "Omit the options that differ, choose another output directory, "
            f"or pass {format_option('overwrite', True)} to change the dataset.",
        )
    return frozenset(outdated)


def _decide_planned_video(plan: Plan, video: VideoPlan, outdated: Collection[str]) -> Decision:
    snapshot, name = plan.snapshot, video.name
    stored = snapshot.videos.get(name)
    if stored is None:
        reason = Reason.NEW
    elif name in outdated:
        reason = Reason.SETTINGS_CHANGED
    elif name in snapshot.incomplete_videos:
        reason = Reason.STORED_FILE_INVALID
    elif _is_salvaged_subset(plan, video):
        return Decision(Action.KEEP, Reason.OTHER_SOURCE)
    elif not _can_replace_stored(plan, video):
        if not _is_confirmed_duplicate(plan, video):
            return Decision(Action.KEEP, Reason.NOT_COMPARED)
        if not _has_additional_data(video, stored):
            return Decision(Action.KEEP, Reason.OTHER_SOURCE)
        reason = Reason.MORE_DATA
    elif not video.source.matches_fingerprint(snapshot.state.fingerprints.get(name, "")):
        reason = Reason.SOURCE_CHANGED
    elif plan.settings.overwrite and stored.resampling < RESAMPLING_VERSION:
        reason = Reason.RESAMPLING_OUTDATED
    elif _has_images_to_retry(video.source, stored, skip_bad=plan.settings.skip_bad):
        reason = Reason.RETRY_UNREADABLE_IMAGES
    else:
        return Decision(Action.KEEP, Reason.UP_TO_DATE)
    return check_data_loss(plan, video) or Decision(Action.BUILD, reason)


def _decide_unplanned_video(plan: Plan, name: str, *, is_invalid: bool) -> Decision:
    """Decide on a stored video that is absent from the source, not selected or unusable."""
    selection = plan.selection
    if name in selection.to_remove:
        return Decision(Action.DROP, Reason.REMOVED)
    if selection.prune_unselected and (name not in selection.selected or is_invalid):
        return Decision(Action.DROP, Reason.PRUNED)
    if skipped := plan.skipped.get(name):
        return Decision(Action.KEEP, skipped.reason, skipped.detail)
    return Decision(Action.KEEP, Reason.NOT_IN_SOURCE)


def _can_replace_stored(plan: Plan, video: VideoPlan) -> bool:
    return plan.settings.overwrite or video.name in plan.selection.updatable_videos


def _is_salvaged_subset(plan: Plan, video: VideoPlan) -> bool:
    """Return whether `video` was salvaged from a corrupt copy of the stored video, and adds no data to it."""
    return (
        video.source.has_losses
        and video.name in plan.confirmed_duplicates
        and not _has_additional_data(video, plan.snapshot.videos[video.name])
    )


def _is_confirmed_duplicate(plan: Plan, video: VideoPlan) -> bool:
    recorded_fingerprints = plan.snapshot.state.duplicate_fingerprints.get(video.name, [])
    return video.name in plan.confirmed_duplicates or any(map(video.source.matches_fingerprint, recorded_fingerprints))


def _has_additional_data(video: VideoPlan, stored: VideoEntry) -> bool:
    if video.source.trajectory and not stored.trajectory:
        return True
    return any(
        set(video.entry.get_stored_frames(modality)).difference(stored.get_stored_frames(modality))
        for modality in MODALITIES
    )


def _has_images_to_retry(source: SourceVideo, stored: VideoEntry, *, skip_bad: bool) -> bool:
    """Check the images that failed to decode earlier: the fingerprint reflects neither that error nor its fix."""
    unreadable = [(modality, frame) for modality in MODALITIES for frame in stored.get_unreadable_frames(modality)]
    undecodable = [key for key in unreadable if key not in source.image_errors]
    if not skip_bad:
        return bool(undecodable)  # rebuild, so that a remaining error is reported
    return any(
        _is_decodable(source, (modality, frame)) for modality, frame in undecodable if frame in source.images[modality]
    )


def _is_decodable(source: SourceVideo, key: ImageKey) -> bool:
    try:
        with source.create_reader_factory([key]).open() as reader:
            reader.read_pixels(key)
    except BadInput:
        return False
    return True


def _has_new_mesh(plan: Plan, video: VideoPlan) -> bool:
    mesh = video.source.mesh
    if mesh is None:
        return False
    if plan.snapshot.get_mesh(video.name) is None:
        return True
    has_changed = plan.snapshot.state.mesh_fingerprints.get(video.name) != mesh.fingerprint
    return has_changed and _can_replace_stored(plan, video)


def _has_other_mesh(plan: Plan, video: VideoPlan) -> bool:
    stored_mesh, source_mesh = plan.snapshot.get_mesh(video.name), video.source.mesh
    return stored_mesh is not None and source_mesh is not None and stored_mesh.sha256 != source_mesh.fingerprint


# Messages


def format_change_notes(plan: Plan, changes: Changes) -> list[str]:
    """Return a note for each decision that the user may not expect."""
    notes = []
    for name, decision in changes.decisions.items():
        if decision.reason is Reason.OTHER_SOURCE and _is_salvaged_subset(plan, plan.videos[name]):
            notes.append(f"{name}: the stored video is kept, because it contains all the salvaged data.")
        elif decision.reason is Reason.OTHER_SOURCE and _has_other_mesh(plan, plan.videos[name]):
            pattern = plan.selection.get_exact_pattern(name)
            hint = f"To replace it, add: {format_option('overwrite', True)} {format_option('include', pattern)}"
            notes.append(f"{name} is kept, although the source has another coverage mesh file. {hint}")
        elif decision.reason is Reason.NOT_COMPARED:
            notes.append(f"{name} came from another source. A build compares the two, and fails if they differ.")
        elif decision.reason is Reason.WOULD_LOSE_DATA:
            notes.append(format_data_loss(name, decision))
        elif decision.action is Action.KEEP and decision.reason is Reason.BAD_INPUT:
            notes.append(f"{name}: the stored rows are kept, because of its error.")
        elif decision.action is Action.KEEP and decision.reason is Reason.NO_ROWS:
            notes.append(f"{name}: the stored rows are kept, because the source yields none ({decision.detail}).")
    unpinned = sorted(set(changes.kept) - plan.selection.pinned_videos)
    if excluded := [name for name in unpinned if videos.parse_video_name(name).matches(plan.settings.exclude)]:
        notes.append(f"Excluded videos that were built earlier are kept. You can {_format_remove_hint(plan, excluded)}")
    if source := plan.selection.source_manifest:
        moved = [name for name in changes.to_build if source.videos[name].parts != plan.selection.selected[name]]
        if moved:
            notes.append(f"In a different split than in the source: {format_list(moved, 8)}.")
    if plan.dataset_settings.is_master and (partial := list(filter(_has_omitted_frames, plan.videos.values()))):
        notes.append(
            f"The step or the splits' frame ranges omit frames of {format_list((video.name for video in partial), 8)}. "
            "Keep their raw data if you may need those frames."
        )
    return notes


def _has_omitted_frames(video: VideoPlan) -> bool:
    return video.entry.rows + video.entry.rows_skipped < len(video.source.images[COLOR.name])


def format_data_loss(name: str, decision: Decision) -> str:
    overwrite = format_option("overwrite", True)
    return f"{name}: the source lacks {decision.detail}. The stored shards are kept unless you pass {overwrite}."


def format_license_change(old_license: str, new_license: str) -> list[str]:
    return [] if old_license == new_license else [f"The license changes from {old_license} to {new_license}."]


def format_failures(plan: Plan, video_names: Collection[str] | None = None) -> list[str]:
    """Return the errors of `video_names`, or of all videos, without repeats: one calibration file may fail many."""
    messages = []
    for name, failure in plan.failures.items():
        if video_names is None or name in video_names:
            has_hint = failure.is_skippable and _is_skip_bad_effective(plan, name)
            hint = f" Or pass {format_option('skip_bad', True)} to skip the rows that need it." if has_hint else ""
            messages.append(failure.message + hint)
    return list(dict.fromkeys(messages))


def _is_skip_bad_effective(plan: Plan, name: str) -> bool:
    """Return whether adding --skip-bad would build the video. It does not replace a complete stored version."""
    if plan.settings.skip_bad:
        return False
    stored = plan.snapshot.videos.get(name)
    return stored is None or plan.settings.overwrite or bool(stored.unreadable or stored.jumps)


def _create_unrebuildable_error(
    plan: Plan, video_names: list[str], decisions: Mapping[str, Decision], outdated: Collection[str]
) -> C3VDError:
    for name in video_names:
        if decisions[name].reason is Reason.WOULD_LOSE_DATA:
            data_loss = format_data_loss(name, decisions[name])
            return OutputConflictError(f"{data_loss} Some of them are missing or corrupt, so nothing was changed.")
    root = plan.snapshot.root
    errors = "".join(f"{message}\n" for message in format_failures(plan, video_names))
    hint = _format_remove_hint(plan, sorted([*video_names, *plan.selection.to_remove]))
    if outdated_names := [name for name in video_names if name in outdated]:
        return OutputConflictError(
            f"{errors}Nothing was changed. These videos cannot be rebuilt, because their raw data is missing, "
            f"unusable or not selected: {format_list(outdated_names, 200)}.",
            f"Build a new dataset from this one, by running `c3vd-build {quote_path(root)} NEW` with the same options. "
            f"Or restore the raw data, or {hint}",
        )
    file = next(file for file in plan.snapshot.videos[video_names[0]].files if not file.is_present(root))
    has_remaining_rows = any(
        exists(root / shard.path) for name in video_names for shard in plan.snapshot.videos[name].shards
    )
    removal_hint = "" if has_remaining_rows else f" Or {hint}"
    return CorruptDatasetError(
        f"{errors}Nothing was changed. {root / file.path} is missing or corrupt, and these videos are "
        f"incomplete: {format_list(video_names)}.",
        "Restore their files, or build from their raw data. Otherwise, "
        f"`c3vd-build {quote_path(root)} NEW --skip-bad` copies all valid data.{removal_hint}",
    )


def _format_remove_hint(plan: Plan, video_names: list[str]) -> str:
    """Return the end of a sentence that suggests removing `video_names`."""
    if set(video_names) == set(plan.snapshot.videos):
        return "build into a new directory"
    return f"remove them with: c3vd-build remove {quote_path(plan.snapshot.root)} {' '.join(video_names)}"
