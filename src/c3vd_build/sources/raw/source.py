"""The Source implementation for raw data in a directory, in a zip or at a DOI."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from c3vd_build.catalog.videos import VideoCandidate, VideoName, parse_video_name
from c3vd_build.config.loader import MergedConfig
from c3vd_build.core.cameras import Fisheye
from c3vd_build.errors import BadInput, BadSettings, NotFoundError, format_option
from c3vd_build.sources.base import Source, SourceVideo
from c3vd_build.sources.filesystems.base import File, RootFileSystem, read_file
from c3vd_build.sources.filesystems.local import LocalFileSystem
from c3vd_build.sources.raw.calibration import parse_calibration
from c3vd_build.sources.raw.discovery import DiscoveryResult, find_videos
from c3vd_build.sources.raw.validation import validate_raw_videos
from c3vd_build.sources.raw.video import RawVideo
from c3vd_build.sources.raw.video_opener import Overrides, VideoOpener
from c3vd_build.storage.directory import DatasetSnapshot
from c3vd_build.utils.executors import WorkerPool, map_in_threads
from c3vd_build.utils.file_status import exists, is_directory, is_file

_DOI_PATTERN = re.compile(r"(?:doi:|https?://(?:dx\.)?doi\.org/)(10\.\S+)", re.IGNORECASE)
_REMOTE_THREAD_COUNT = 4  # threads hide a server's latency; on a local disk they would only contend for the GIL


class RawSource(Source):
    """Raw videos at `location`, a path or a DOI. `server` is the Dataverse URL for a DOI."""

    def __init__(self, location: str, server: str | None) -> None:
        root = _open_root(location, server)
        self._root = root
        self.directory = root.root if isinstance(root, LocalFileSystem) and not root.single_file_name else None
        self.is_remote = not isinstance(root, LocalFileSystem)
        self.archive_license = root.license

    @property
    def scan_errors(self) -> list[str]:
        return self._discovery.scan_errors

    def list_candidates(self) -> list[VideoCandidate]:
        return self._candidates

    def open_videos(
        self, names: Sequence[str], config: MergedConfig, snapshot: DatasetSnapshot
    ) -> dict[str, SourceVideo | BadInput]:
        settings = config.settings
        opener = VideoOpener()
        explicit_overrides = Overrides(_read_intrinsics(settings.intrinsics), settings.first_frame)

        def open_video(name: str) -> SourceVideo | BadInput:
            video_name = parse_video_name(name)
            overrides = explicit_overrides
            if not config.ignores_stored_settings:
                overrides = _merge_stored_overrides(explicit_overrides, video_name, snapshot)
            try:
                video = opener.open_video(video_name, self._discovery.copies[name], overrides)
            except BadInput as error:
                return error
            is_unchanged = name in snapshot.videos and snapshot.state.fingerprints.get(name) == video.fingerprint
            trust_poses = settings.trust_poses or (is_unchanged and snapshot.videos[name].trusted_poses)
            return replace(video, trust_poses=trust_poses, trust_discontinuities=trust_poses and not settings.skip_bad)

        videos = map_in_threads(open_video, names, _REMOTE_THREAD_COUNT) if self.is_remote else map(open_video, names)
        return dict(zip(names, videos, strict=True))

    def validate_videos(
        self, videos: Mapping[str, SourceVideo], workers: WorkerPool
    ) -> dict[str, SourceVideo | BadInput]:
        raw_videos = {name: video for name, video in videos.items() if isinstance(video, RawVideo)}
        return validate_raw_videos(raw_videos, workers)

    @cached_property
    def _candidates(self) -> list[VideoCandidate]:
        return self._discovery.list_candidates()

    @cached_property
    def _discovery(self) -> DiscoveryResult:
        return find_videos(self._root)


def _open_root(location: str, server: str | None) -> RootFileSystem:
    if match := _DOI_PATTERN.fullmatch(location):
        from c3vd_build.sources.filesystems.dataverse import DataverseFileSystem  # the HTTP client is slow to import

        return DataverseFileSystem.from_doi(f"doi:{match[1]}", server)
    if server:
        raise BadSettings(
            f"{format_option('server')} requires a DOI as the source, but the source is {location}.",
            "Omit it, or pass a DOI such as doi:10.7281/T1/JC64MK.",
        )
    path = Path(os.path.abspath(os.path.expanduser(location)))
    if not exists(path):
        raise NotFoundError(
            f"{location} does not exist.", "The source must be a directory, a zip, a DOI or a built dataset."
        )
    if is_directory(path):
        return LocalFileSystem(path)
    return LocalFileSystem(path.parent, single_file_name=path.name)


def _merge_stored_overrides(explicit: Overrides, video: VideoName, snapshot: DatasetSnapshot) -> Overrides:
    """Fill the unset overrides from the output dataset.

    A stored video keeps its stored overrides. A new video inherits those on which its release and category agree.
    """
    if snapshot.manifest is None:
        return explicit
    stored_entry = snapshot.videos.get(video.name)
    entries = [stored_entry] if stored_entry else snapshot.videos_by_group.get((video.release, video.category), [])
    cameras = snapshot.manifest.cameras
    lenses = {cameras[entry.camera].fisheye if "intrinsics" in entry.overrides else None for entry in entries}
    first_frames = {entry.first_pose_frame for entry in entries if stored_entry or "first_frame" in entry.overrides}
    stored_lens = lenses.pop() if len(lenses) == 1 else None
    stored_first_frame = first_frames.pop() if len(first_frames) == 1 else None

    first_frame = explicit.first_frame
    if first_frame is None and stored_entry and "first_frame" in stored_entry.overrides:
        first_frame = stored_first_frame
    return Overrides(explicit.intrinsics or stored_lens, first_frame, fallback_first_frame=stored_first_frame)


def _read_intrinsics(location: str | None) -> Fisheye | None:
    if location is None:
        return None
    path = Path(location).expanduser()
    if not is_file(path):
        raise BadSettings(f"{format_option('intrinsics', location)} is not a file.")
    data = read_file(LocalFileSystem(path.parent), File(path.name, path.stat().st_size, content_version=0))
    return parse_calibration(data, location)
