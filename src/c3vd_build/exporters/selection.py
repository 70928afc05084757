"""Selection of the frames that form each scene."""

import logging
from collections import Counter, defaultdict
from enum import Enum

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.core.units import LengthUnit
from c3vd_build.exporters.base import Scene
from c3vd_build.loaders.reader import VideoSubset
from c3vd_build.loaders.scenes import list_scene_frames
from c3vd_build.utils.text import format_count, format_list

_logger = logging.getLogger(__name__)


class _Outcome(Enum):
    """A way in which a video's export differs from one complete scene. The values are used in notes."""

    SKIPPED_WITHOUT_POSES = "Skipped videos without poses"
    SKIPPED_WITHOUT_DEPTH = "Skipped videos without depth"
    RANDOM_POINTS = "Videos without depth get random initial points"
    ONLY_HELD_OUT_FRAME = "Scenes whose only frame is held out get random initial points"
    MESH_OMITTED = "Omitted mesh.ply, which may match either side of a pose discontinuity"


class SceneSelection:
    """The scenes of the videos added so far, and a record of what was split or skipped."""

    def __init__(self, unit: LengthUnit, *, requires_depth: bool, no_depth: bool) -> None:
        self.scenes: list[Scene] = []
        self._unit = unit
        self._requires_depth = requires_depth
        self._no_depth = no_depth
        self._video_names_by_outcome: dict[_Outcome, list[str]] = defaultdict(list)
        self._scenes_by_split_video: dict[str, list[Scene]] = defaultdict(list)
        self._skipped_frame_counts: dict[str, Counter[str]] = defaultdict(Counter)  # by label, then by video name

    def add_video(self, subset: VideoSubset) -> None:
        """Add one scene for each continuous segment of the video's usable frames."""
        video = subset.video
        frames_with_pose = [frame for frame in subset.frames if video.has_pose(frame)]
        if not frames_with_pose:
            self._record_outcome(_Outcome.SKIPPED_WITHOUT_POSES, video.name)
            return

        frames_by_scene = list_scene_frames(subset)
        frames = [frame for scene_frames in frames_by_scene.values() for frame in scene_frames]
        has_depth = video.has_image(DEPTH, frames[0]) and not self._no_depth
        if self._requires_depth and not has_depth:
            self._record_outcome(_Outcome.SKIPPED_WITHOUT_DEPTH, video.name)
            return
        if not has_depth and not self._no_depth:
            self._record_outcome(_Outcome.RANDOM_POINTS, video.name)

        self._count_skipped_frames("without a pose", video.name, len(subset.frames) - len(frames_with_pose))
        self._count_skipped_frames("without depth", video.name, len(frames_with_pose) - len(frames))

        has_mesh = video.entry.mesh is not None and not self._no_depth
        if has_mesh and video.entry.jumps:
            self._record_outcome(_Outcome.MESH_OMITTED, video.name)
            has_mesh = False

        for name, segment in frames_by_scene.items():
            scene = Scene(name, video, segment, self._unit, has_depth=has_depth, has_mesh=has_mesh)
            _logger.debug("Scene %s: %d frames, depth=%s, mesh=%s", name, len(segment), has_depth, has_mesh)
            self.scenes.append(scene)
            if has_depth and not scene.surface_frames:
                self._record_outcome(_Outcome.ONLY_HELD_OUT_FRAME, name)
            if len(frames_by_scene) > 1:
                self._scenes_by_split_video[video.name].append(scene)

    def format_notes(self) -> list[str]:
        """Return one message for each outcome, each split video and each reason for skipping frames."""
        notes = [f"{outcome.value}: {format_list(names)}." for outcome, names in self._video_names_by_outcome.items()]
        for video_name, scenes in self._scenes_by_split_video.items():
            spans = [f"{scene.name} (frames {scene.frames[0]}-{scene.frames[-1]})" for scene in scenes]
            notes.append(f"Split {video_name} into scenes at its pose discontinuities: {format_list(spans)}.")
        for label, counts in self._skipped_frame_counts.items():
            frame_count = format_count(counts.total(), "frame")
            notes.append(f"Skipped {frame_count} {label}, in {format_list(counts)}.")
        return notes

    def _record_outcome(self, outcome: _Outcome, video_name: str) -> None:
        _logger.debug("Video %s: %s", video_name, outcome.name)
        self._video_names_by_outcome[outcome].append(video_name)

    def _count_skipped_frames(self, label: str, video_name: str, frame_count: int) -> None:
        if frame_count:
            self._skipped_frame_counts[label][video_name] += frame_count
