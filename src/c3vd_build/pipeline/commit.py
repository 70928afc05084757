"""Atomic updates of the output dataset: its videos, manifest, assets, dataset card and build state."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from c3vd_build.catalog.modalities import COLOR, DEPTH
from c3vd_build.catalog.releases import V2
from c3vd_build.config.options import DatasetSettings
from c3vd_build.core.poses import Trajectory
from c3vd_build.core.triplet_sampler import make_triplet, spans_discontinuity
from c3vd_build.core.units import FAR_DEPTH_CODE
from c3vd_build.errors import CorruptDatasetError, OutputConflictError
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.pipeline.merge import collect_overrides, resolve_chosen_license
from c3vd_build.pipeline.plan import Plan
from c3vd_build.pipeline.staging import StagedMesh, StagedVideo
from c3vd_build.pipeline.video_plan import get_row_images
from c3vd_build.storage import dataset_card, png
from c3vd_build.storage.directory import BuildState, DatasetDirectory, DatasetSnapshot, compute_content_digest
from c3vd_build.storage.manifest import (
    CARD_FILE,
    FORMAT_NAME,
    FORMAT_VERSION,
    MANIFEST_FILE,
    SAMPLE_PATH,
    BaselineStatistics,
    Manifest,
    Shard,
    SplitSummary,
    VideoEntry,
    create_file_entry,
    get_mask_path,
)
from c3vd_build.storage.schema import encode_field_mask, get_column_types
from c3vd_build.storage.trajectory import read_trajectory
from c3vd_build.utils.file_status import exists, is_file
from c3vd_build.utils.text import parse_ranges
from c3vd_build.utils.types import Array
from c3vd_build.visualization.html import create_heat_map, resize_to_tile

_logger = logging.getLogger(__name__)

type _Files = dict[str, Path | bytes]  # a staged file or the content, by path in the dataset


class DatasetCommitter:
    """Commits changes to the dataset of `snapshot`. The caller must hold the dataset's lock."""

    def __init__(self, snapshot: DatasetSnapshot) -> None:
        self.manifest = snapshot.manifest  # as of the last commit
        self.pending_meshes: dict[str, StagedMesh] = {}  # each is committed once its video is in the dataset
        self.notes: list[str] = []
        self._root = snapshot.root
        self._state = snapshot.state
        self._baselines_mm: dict[Shard, Array] = {}
        self._sample_png: tuple[Shard, bytes] | None = None

    def commit_videos(self, plan: Plan, added: Sequence[StagedVideo], dropped: Sequence[str]) -> None:
        """Add the complete videos `added` and delete `dropped`. Only the files that change are written."""
        manifest, files = self._create_manifest(plan, added, dropped)
        if not manifest.videos:
            return
        meshes = {name: self.pending_meshes.pop(name) for name in manifest.videos if name in self.pending_meshes}
        videos = dict(manifest.videos)
        for name, mesh in meshes.items():
            videos[name] = replace(videos[name], mesh=mesh.file)
            files[mesh.file.path] = mesh.path
        manifest = replace(manifest, videos=videos)
        manifest = replace(manifest, splits=self._summarize_splits(manifest))
        assets = self._render_assets(manifest, files)
        manifest = replace(manifest, assets=[create_file_entry(path, content) for path, content in assets.items()])
        files |= {path: content for path, content in assets.items() if self._read_file(path) != content}

        old_paths = {file.path for file in self.manifest.files} if self.manifest else set()
        for path in files:
            if path not in old_paths and exists(self._root / path):
                raise OutputConflictError(
                    f"{self._root / path} would be overwritten, but c3vd-build did not write it.",
                    "Move it and run the build again.",
                )
        if manifest != self.manifest or not exists(self._root / MANIFEST_FILE):
            files[MANIFEST_FILE] = manifest.encode()
        card_files = self._render_card_files(manifest)
        files |= card_files

        state = replace(
            self._record_versions(plan, added, manifest),
            source_overrides=collect_overrides(plan),
            mesh_fingerprints=self._state.mesh_fingerprints | {name: mesh.fingerprint for name, mesh in meshes.items()},
            card_sha256=_compute_sha256(card_files[CARD_FILE]) if card_files else self._state.card_sha256,
        )
        state = plan.selection.record_in_state(state, manifest.videos)
        directory = DatasetDirectory(self._root)
        if files or state != self._state or not directory.has_backup_manifest():
            obsolete_paths = sorted(old_paths - {file.path for file in manifest.files})
            directory.commit_files(files, obsolete_paths, state)
            _logger.debug("Committed %d videos and dropped %d: %d files written", len(added), len(dropped), len(files))
        self.manifest, self._state = manifest, state

    def _create_manifest(
        self, plan: Plan, added: Sequence[StagedVideo], dropped: Sequence[str]
    ) -> tuple[Manifest, _Files]:
        """Return the next manifest without its splits, assets and new meshes, and the files of `added`."""
        old = self.manifest
        videos = {name: video for name, video in old.videos.items() if name not in dropped} if old else {}
        cameras = dict(old.cameras) if old else {}
        files: _Files = {}
        for video in added:
            entry, video_files = video.collect_files()
            mesh = videos[video.name].mesh if video.name in videos else None  # possibly from this build's last commit
            if mesh and mesh.is_present(self._root):
                entry = replace(entry, mesh=mesh)
            videos[video.name] = entry
            cameras[entry.camera] = video.plan.camera_setup
            files |= video_files
            self._baselines_mm |= _measure_baselines(entry, video.plan.source.trajectory, plan.dataset_settings)
        archive_license = plan.archive_license or (old.archive_license if old else None)
        manifest = Manifest(
            format=FORMAT_NAME,
            format_version=FORMAT_VERSION,
            settings=plan.dataset_settings,
            chosen_step=plan.settings.step,
            columns=old.columns if old and not added else get_column_types(plan.dataset_settings.layout),
            split_patterns=plan.settings.splits,
            evaluate=plan.settings.evaluate,
            chosen_license=resolve_chosen_license(plan),
            archive_license=None if archive_license == V2.license else archive_license,
            splits={},
            cameras={name: cameras[name] for name in sorted({video.camera for video in videos.values()})},
            videos=dict(sorted(videos.items())),
            assets=[],
            left_out={},
            excluded=[],
        )
        return plan.selection.record_in_manifest(manifest, plan.skipped), files

    def _record_versions(self, plan: Plan, added: Sequence[StagedVideo], manifest: Manifest) -> BuildState:
        """Return the state with the identities of the added videos, the replaced ones and the confirmed duplicates."""
        fingerprints = self._state.fingerprints | {video.name: video.plan.source.fingerprint for video in added}
        replaced_digests = dict(self._state.replaced_digests)
        duplicates = dict(self._state.duplicate_fingerprints)
        for name in plan.confirmed_duplicates:
            duplicates[name] = sorted({*duplicates.get(name, []), plan.videos[name].source.fingerprint})
        for name, old_entry in self.manifest.videos.items() if self.manifest else ():
            if manifest.videos.get(name) != old_entry:
                replaced_digests[name] = sorted({*replaced_digests.get(name, []), compute_content_digest(old_entry)})
                duplicates.pop(name, None)
        return replace(
            self._state,
            fingerprints={name: fingerprints[name] for name in manifest.videos if name in fingerprints},
            replaced_digests=replaced_digests,
            duplicate_fingerprints=duplicates,
        )

    def _summarize_splits(self, manifest: Manifest) -> dict[str, SplitSummary]:
        split_names = [name for name in manifest.split_patterns if manifest.get_shards(name)]
        return {name: self._summarize_split(manifest, name) for name in split_names}

    def _summarize_split(self, manifest: Manifest, split: str) -> SplitSummary:
        shards, videos = manifest.get_shards(split), manifest.get_videos(split)
        if self.manifest and self.manifest.get_shards(split) == shards:
            return self.manifest.splits[split]
        for video in videos.values():
            if video.shards[0] not in self._baselines_mm:
                trajectory = None
                with suppress(CorruptDatasetError):  # one video's corruption must not block changes to the others
                    trajectory = read_trajectory(self._root, video)
                self._baselines_mm |= _measure_baselines(video, trajectory, manifest.settings)
        baselines_mm = np.concatenate([self._baselines_mm[shard] for shard in shards])
        quantiles = np.quantile(baselines_mm, (0, 0.5, 1)).round(4).tolist() if len(baselines_mm) else None
        return SplitSummary(
            videos=len(videos),
            rows=sum(shard.rows for shard in shards),
            bytes=sum(shard.bytes for shard in shards),
            baseline_mm=BaselineStatistics(*quantiles) if quantiles else None,
        )

    def _render_assets(self, manifest: Manifest, files: Mapping[str, Path | bytes]) -> dict[str, bytes]:
        """Return the card's sample image and each camera's mask, by path."""
        assets = {SAMPLE_PATH: self._render_sample(manifest, files)}
        for camera_name, camera_setup in manifest.cameras.items():
            if mask := encode_field_mask(camera_setup):
                assets[get_mask_path(camera_name)] = mask
        return assets

    def _render_sample(self, manifest: Manifest, files: Mapping[str, Path | bytes]) -> bytes:
        """Render the first row of the first video's middle shard, or the next intact row."""
        staged_paths = {path: content for path, content in files.items() if isinstance(content, Path)}
        for name, video in manifest.videos.items():
            shard = video.shards[len(video.shards) // 2]
            if self._sample_png and self._sample_png[0] == shard:
                return self._sample_png[1]
            try:
                stored_video = StoredVideo(self._root, manifest, name, staged_paths=staged_paths)
            except CorruptDatasetError:  # an incomplete video must not block the removal of another
                continue
            for frame in parse_ranges(shard.frames):
                with suppress(CorruptDatasetError):
                    self._sample_png = (shard, png.encode(_render_sample_row(stored_video, frame)))
                    return self._sample_png[1]
        raise CorruptDatasetError.from_path(self._root / shard.path)

    def _render_card_files(self, manifest: Manifest) -> dict[str, bytes]:
        """Return the new dataset card with a backup of an edited one, or {} if the current card still applies."""
        current = self._read_file(CARD_FILE)
        rendered = dataset_card.render_card(manifest)
        if current == rendered:
            return {}
        if (
            current is None
            or _compute_sha256(current) == self._state.card_sha256
            or dataset_card.is_unedited(current, self.manifest)
        ):
            return {CARD_FILE: rendered}
        if manifest == self.manifest and dataset_card.matches_manifest(current, manifest):
            return {}
        backup_name = dataset_card.get_backup_name(current)
        self.notes.append(
            f"The dataset card is outdated and may contain manual edits, so it was saved as {backup_name}."
        )
        return {backup_name: current, CARD_FILE: rendered}

    def _read_file(self, path: str) -> bytes | None:
        return (self._root / path).read_bytes() if is_file(self._root / path) else None


def _measure_baselines(
    video: VideoEntry, trajectory: Trajectory | None, settings: DatasetSettings
) -> dict[Shard, Array]:
    """Return each shard's camera distances in mm: from center to neighbor, or between consecutive frame rows."""
    if trajectory is None:
        return {shard: np.empty(0) for shard in video.shards}
    baselines_mm = {}
    for shard in video.shards:
        frames = parse_ranges(shard.frames)
        if settings.layout == "frames":
            pairs = [pair for pair in pairwise(frames) if not spans_discontinuity(pair, video.jumps)]
        else:
            pairs = [pair for frame in frames for pair in pairwise(make_triplet(frame, settings.stride))]
        distances_mm = trajectory.compute_distance_mm(*np.reshape(pairs, (-1, 2)).T)
        baselines_mm[shard] = distances_mm[np.isfinite(distances_mm)]
    return baselines_mm


def _render_sample_row(video: StoredVideo, frame: int) -> Array:
    """Return the color images of the row at `frame` side by side, followed by its depth if it has one."""
    keys = get_row_images(frame, video.settings).values()
    tiles = [resize_to_tile(video.read_pixels(COLOR, index)) for modality, index in keys if modality == COLOR.name]
    if video.has_image(DEPTH, frame):
        depth_codes = video.read_pixels(DEPTH, frame)
        tiles.append(resize_to_tile(create_heat_map(depth_codes / FAR_DEPTH_CODE, depth_codes > 0)))
    return np.hstack(tiles)


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
