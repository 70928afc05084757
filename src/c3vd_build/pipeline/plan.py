"""The build plan: a `PlanResult` for each selected video. A plan is immutable; an update returns a new one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from c3vd_build.config.loader import MergedConfig
from c3vd_build.config.options import DEFAULTS, DatasetSettings, Settings
from c3vd_build.config.splits import SplitPatterns
from c3vd_build.errors import format_option
from c3vd_build.pipeline.selection import Action, Decision, Reason, Selection, select_videos
from c3vd_build.pipeline.video_plan import PlanResult, VideoFailure, VideoPlan, plan_video
from c3vd_build.sources.base import Source
from c3vd_build.storage.directory import DatasetDirectory, DatasetSnapshot
from c3vd_build.utils.executors import WorkerPool
from c3vd_build.utils.text import format_list

_BAD_INPUT = Decision(Action.SKIP, Reason.BAD_INPUT, "its source files could not be used")


@dataclass(frozen=True)
class Plan:
    """What the source and the settings ask for, whether or not the output dataset already holds it."""

    selection: Selection
    results: Mapping[str, PlanResult] = field(default_factory=dict)  # by name, for each selected video
    scan_errors: list[str] = field(default_factory=list)  # a message for each source path that could not be listed
    archive_license: str | None = None
    can_hard_link: bool = False  # the source and the output are on one file system
    confirmed_duplicates: frozenset[str] = frozenset()  # equal to the stored videos that came from elsewhere
    notes: list[str] = field(default_factory=list)

    @property
    def snapshot(self) -> DatasetSnapshot:
        return self.selection.snapshot

    @property
    def settings(self) -> Settings:
        return self.selection.settings

    @cached_property
    def dataset_settings(self) -> DatasetSettings:
        return self.settings.to_dataset_settings()

    @cached_property
    def videos(self) -> dict[str, VideoPlan]:
        return {name: result for name, result in self.results.items() if isinstance(result, VideoPlan)}

    @cached_property
    def failures(self) -> dict[str, VideoFailure]:
        return {name: result for name, result in self.results.items() if isinstance(result, VideoFailure)}

    @cached_property
    def skipped(self) -> dict[str, Decision]:
        """Every source video that is not in `videos`."""
        without_rows = {name: result for name, result in self.results.items() if isinstance(result, Decision)}
        return {**dict.fromkeys(self.failures, _BAD_INPUT), **self.selection.skipped, **without_rows}

    def replace_results(self, results: Mapping[str, PlanResult]) -> Self:
        return replace(self, results={**self.results, **results})

    def replace_snapshot(self, snapshot: DatasetSnapshot) -> Self:
        return replace(self, selection=replace(self.selection, snapshot=snapshot))


def create_plan(source: Source, config: MergedConfig, snapshot: DatasetSnapshot) -> Plan:
    """Select and plan the videos of `source`, without decoding an image."""
    selection = select_videos(source, config, snapshot)
    videos = source.open_videos(list(selection.selected), config, snapshot)
    results = {name: plan_video(videos[name], parts, selection.settings) for name, parts in selection.selected.items()}
    results |= _fail_videos_lost_by_master(selection, results)
    return Plan(
        selection=selection,
        results=results,
        scan_errors=source.scan_errors,
        archive_license=source.archive_license,
        can_hard_link=source.directory is not None
        and DatasetDirectory(snapshot.root).is_on_same_device(source.directory),
        notes=[*config.override_notes, *selection.notes],
    )


def validate_plan(plan: Plan, video_names: Sequence[str], source: Source, workers: WorkerPool) -> Plan:
    """Validate the poses of `video_names`, and plan them again with the errors, lenses and releases detected."""
    validated = source.validate_videos({name: plan.videos[name].source for name in video_names}, workers)
    parts = plan.selection.selected
    plan = plan.replace_results({name: plan_video(validated[name], parts[name], plan.settings) for name in validated})
    selection = plan.selection.filter_by_release({name: video.entry.release for name, video in plan.videos.items()})
    rejected = plan.selection.selected.keys() - selection.selected.keys()
    results = {name: result for name, result in plan.results.items() if name not in rejected}
    return replace(plan, selection=selection, results=results)


def _fail_videos_lost_by_master(selection: Selection, results: Mapping[str, PlanResult]) -> dict[str, VideoFailure]:
    """Return a failure for each video that a master cannot store, because its raw data is about to be deleted."""
    settings = selection.settings
    # The dataset of a published protocol has the layout of a master, but its splits take only that protocol's videos.
    is_protocol_dataset = settings.evaluate != DEFAULTS.evaluate
    # A dataset that is derived from another one, rather than merged with it, replaces nothing.
    is_derived = selection.source_manifest and (selection.provided_videos or not selection.snapshot.videos)
    if not settings.to_dataset_settings().is_master or is_derived:
        return {}
    failures = {}
    for name, decision in {**selection.skipped, **results}.items():
        if not isinstance(decision, Decision) or name in selection.snapshot.videos:
            continue
        exclusion = f"To omit it, pass {format_option('exclude', selection.get_exact_pattern(name))}."
        if decision.reason is Reason.NO_ROWS:
            failures[name] = VideoFailure(f"The master cannot store {name}: {decision.detail}. {exclusion}")
        elif decision.reason is Reason.NO_SPLIT and not is_protocol_dataset:
            failures[name] = VideoFailure(
                f"The master cannot store {name}, because it matches no split: {_format_splits(settings.splits)}. "
                f"Rename it so that it matches one, or build another master with a config's [splits]. {exclusion}"
            )
    return failures


def _format_splits(splits: SplitPatterns) -> str:
    return "; ".join(f"{split} is {format_list(patterns, 4)}" for split, patterns in splits.items())
