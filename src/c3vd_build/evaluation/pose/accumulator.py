"""Collecting the poses that are added to a Scorer."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Self

import numpy as np

from c3vd_build.config.options import RELATIVE_CONVENTIONS, PoseConvention
from c3vd_build.errors import BadInput
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.predictions.trajectory_io import PredictedTrajectory, to_rigid_transforms
from c3vd_build.utils.types import Array


class PoseAccumulator:
    """The poses added so far. A relative pose relates its frame to the video's next frame in `input_index`."""

    def __init__(self, input_index: Sequence[tuple[str, int]], convention: PoseConvention) -> None:
        self._convention = convention
        self._input_frames: dict[str, list[int]] = defaultdict(list)
        for name, frame in input_index:
            self._input_frames[name].append(frame)
        self._poses: dict[str, dict[int, Array]] = {}

    def reset(self) -> None:
        self._poses = {}

    def add_pose(self, name: str, frame: int, matrix: Array) -> None:
        location = f"The pose of frame {frame} of {name}"
        if matrix.shape not in ((4, 4), (3, 4)):
            raise BadInput(f"{location} has shape {matrix.shape}; expected (4, 4) or (3, 4).")
        if frame in self._poses.get(name, ()):
            raise BadInput(f"{location} was added twice.", "Call reset() before each epoch.")
        pose = to_rigid_transforms(matrix.reshape(1, -1), [location])[0]
        self._poses.setdefault(name, {})[frame] = pose

    def merge(self, other: Self) -> None:
        for name, poses in other._poses.items():
            merged_poses = self._poses.setdefault(name, {})
            for frame, pose in poses.items():
                # The choice between two poses of one frame is arbitrary, but the same on every rank.
                merged_poses[frame] = min(pose, merged_poses.get(frame, pose), key=np.ndarray.tobytes)

    def select_partial_frames(self, name: str, depth_frames: frozenset[int]) -> frozenset[int]:
        """Return the frames of video `name` on which a partial result scores poses."""
        if name not in self._poses:
            return frozenset()
        if self._convention in RELATIVE_CONVENTIONS:
            return frozenset(self._find_longest_chain(name))
        return depth_frames.union(self._poses[name])  # a frame with depth but no pose is untracked

    def build_trajectories(self, truth: GroundTruth) -> dict[str, PredictedTrajectory]:
        """Return a trajectory for each video of `truth` that has poses, or {} if no pose was added."""
        videos = truth.videos_with_poses if self._poses else []
        return {video.name: self._build_trajectory(video) for video in videos}

    def _build_trajectory(self, video: GroundTruthVideo) -> PredictedTrajectory:
        poses = self._poses.get(video.name)
        if not poses:
            raise BadInput(
                f"Poses are missing for {video.name}.",
                "If none of its frames was tracked, add one NaN pose. "
                "To score only the frames added so far, call result(partial=True).",
            )
        frames = matrix_frames = sorted(poses)
        if self._convention in RELATIVE_CONVENTIONS:
            frames = self._find_longest_chain(video.name) if video.added_frames else self._input_frames[video.name]
            matrix_frames = frames[:-1]
            if missing_frames := [frame for frame in matrix_frames if frame not in poses]:
                raise BadInput(f"The relative pose of frame {missing_frames[0]} of {video.name} is missing.")
        matrices = np.reshape([poses[frame] for frame in matrix_frames], (-1, 4, 4))
        return PredictedTrajectory(frames, matrices, self._convention)

    def _find_longest_chain(self, name: str) -> list[int]:
        """Return the longest run of input frames that the added relative poses connect."""
        steps = pairwise(self._input_frames[name])
        runs = [list(run) for is_added, run in groupby(steps, lambda step: step[0] in self._poses[name]) if is_added]
        return sorted({frame for step in max(runs, key=len, default=[]) for frame in step})
