"""The rules for taking videos from another dataset: no video changes its split, and no license becomes weaker."""

from msgspec.structs import replace

from c3vd_build.catalog.releases import V1, resolve_license, select_stricter_license
from c3vd_build.config.splits import remove_private_patterns
from c3vd_build.errors import OutputConflictError, format_option
from c3vd_build.pipeline.plan import Plan
from c3vd_build.storage.diff import describe_split_change
from c3vd_build.storage.directory import SourceOverrides
from c3vd_build.storage.manifest import Manifest, hash_json

_MAX_LISTED_MOVES = 20


def check_split_moves(plan: Plan) -> None:
    """Raise OutputConflictError if a merge would put a video into another split than its source has it in."""
    source = plan.selection.source_manifest
    if source is None or _is_split_override_allowed(plan, source):
        return
    moves = []
    for name, video in plan.videos.items():
        if name not in plan.snapshot.videos:
            moves += describe_split_change(name, source.videos[name].parts, video.entry.parts)
    if moves:
        raise OutputConflictError(
            f"Nothing was changed, because the splits of {plan.snapshot.root} would move videos (source -> output):"
            + "".join(f"\n  {move}" for move in moves[:_MAX_LISTED_MOVES]),
            f"Omit those videos with {format_option('exclude')}, or pass {format_option('overwrite', True)} to move "
            "them. That also replaces the stored videos that differ from the source's.",
        )


def resolve_chosen_license(plan: Plan) -> str | None:
    """Return the manifest's `chosen_license`: --license, or what gives the stricter of the two datasets' licenses."""
    if plan.settings.license:
        return plan.settings.license
    manifest, source = plan.snapshot.manifest, plan.selection.source_manifest
    if manifest is None:
        return source.chosen_license if source else None
    source_license = _get_source_license(plan)
    if source is None or source_license is None or source_license in _get_recorded_overrides(plan).licenses:
        return manifest.chosen_license
    _select_license(plan, manifest.license, source_license)  # raises if they conflict
    if not (manifest.chosen_license or source.chosen_license) and manifest.archive_license == source.archive_license:
        return None  # the releases' defaults apply, of which the strictest wins

    # A v1 video determines the license only until it is removed, so the choice is made for the other videos.
    stored_releases = set(manifest.releases) - {V1}
    source_releases = {video.entry.release for video in plan.videos.values()} - {V1}
    if not source_releases:
        return manifest.chosen_license
    source_license = resolve_license(source_releases, source.chosen_license, source.archive_license)
    if not stored_releases:
        return source_license
    stored_license = resolve_license(stored_releases, manifest.chosen_license, manifest.archive_license)
    return _select_license(plan, stored_license, source_license)


def collect_overrides(plan: Plan) -> SourceOverrides | None:
    """Return the state's `source_overrides`, with those that this build makes."""
    source = plan.selection.source_manifest
    if source is None:
        return plan.snapshot.state.source_overrides if plan.snapshot.manifest else SourceOverrides()
    overrides = plan.snapshot.state.source_overrides or _get_recorded_overrides(plan)
    if _is_split_override_allowed(plan, source) and plan.selection.has_other_splits:
        overrides = replace(overrides, split_digests=sorted({*overrides.split_digests, _hash_splits(source)}))
    if plan.settings.license and (source_license := _get_source_license(plan)):
        overrides = replace(overrides, licenses=sorted({*overrides.licenses, source_license}))
    return overrides


def _select_license(plan: Plan, stored_license: str, source_license: str) -> str:
    stricter_license = select_stricter_license(stored_license, source_license)
    if stricter_license is None:
        raise OutputConflictError(
            f"The source's license {source_license} conflicts with the license {stored_license} of "
            f"{plan.snapshot.root}, so nothing was changed.",
            f"Set the license of the combined dataset with {format_option('license')}.",
        )
    return stricter_license


def _is_split_override_allowed(plan: Plan, source: Manifest) -> bool:
    if plan.snapshot.manifest is None or plan.settings.overwrite:
        return True
    return _hash_splits(source) in _get_recorded_overrides(plan).split_digests


def _get_recorded_overrides(plan: Plan) -> SourceOverrides:
    """Return the overrides that apply to this source. They never apply to one that has provided no stored video."""
    source, snapshot = plan.selection.source_manifest, plan.snapshot
    if source is None or not plan.selection.provided_videos:
        return SourceOverrides()
    if snapshot.state.source_overrides:
        return snapshot.state.source_overrides
    # An earlier release recorded none. A dataset that has only this source's videos differs from it on request.
    if snapshot.manifest is None or plan.selection.provided_videos != snapshot.videos.keys():
        return SourceOverrides()
    source_license = _get_source_license(plan)
    has_other_license = snapshot.manifest.chosen_license not in (None, source.chosen_license)
    return SourceOverrides(
        split_digests=[_hash_splits(source)] if plan.selection.has_other_splits else [],
        licenses=[source_license] if source_license and has_other_license else [],
    )


def _get_source_license(plan: Plan) -> str | None:
    """Return the license of the videos that the plan takes from a source dataset, or None if it takes none."""
    source = plan.selection.source_manifest
    if source is None or not plan.videos:
        return None
    releases = [video.entry.release for video in plan.videos.values()]
    return resolve_license(releases, source.chosen_license, source.archive_license)


def _hash_splits(source: Manifest) -> str:
    """Hash only the patterns of published videos, because the others appear and disappear with their videos."""
    return hash_json(remove_private_patterns(source.split_patterns, {}))[:32]
