"""The prediction files that were assigned to each video and task."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.array_io import SavedArray
from c3vd_build.evaluation.predictions.depth_io import DepthLocation
from c3vd_build.evaluation.predictions.layouts import Layout
from c3vd_build.evaluation.predictions.trajectory_io import (
    PoseCountError,
    PredictedTrajectory,
    join_trajectories,
    read_predicted_trajectory,
)
from c3vd_build.evaluation.protocol import Protocol


class TrajectoryFile(NamedTuple):
    """The predicted trajectory of a video, or of one of its scenes."""

    source: Path | SavedArray
    video: GroundTruthVideo  # restricted to that scene
    layout: Layout | None  # of the system that wrote the file

    def read_poses(self, protocol: Protocol) -> PredictedTrajectory:
        """Read the file. The caller's options take precedence over the conventions of the system that wrote it."""
        layout = self.layout
        if not layout:
            return read_predicted_trajectory(self.source, self.video, protocol.convention, protocol.pose_fps)
        convention = protocol.convention or layout.pose_convention
        try:
            trajectory = read_predicted_trajectory(self.source, self.video, convention, protocol.pose_fps)
        except PoseCountError as error:
            error.hint = (
                f"{layout.system} writes a line for each frame that it trains on, so the file is truncated or its "
                "scene has other frames. Run the system again, or move the file away to score no poses."
            )
            if layout.held_out != self.video.held_out:
                error.hint = layout.format_held_out_hint()
            raise
        return replace(trajectory, declared_unit_mm=layout.pose_unit_mm)


@dataclass
class PredictionFiles:
    """The predictions of each task, by video name. A task has either no video or every video with ground truth."""

    depth: dict[str, dict[int, DepthLocation]] = field(default_factory=dict)
    renders: dict[str, dict[int, Path]] = field(default_factory=dict)
    trajectories: dict[str, list[TrajectoryFile]] = field(default_factory=dict)
    surfaces: dict[str, Path] = field(default_factory=dict)
    depth_units_mm: set[float | None] = field(default_factory=set)  # that the layouts imply; None if unknown
    layouts: dict[str, Layout] = field(default_factory=dict)
    skipped_names: list[str] = field(default_factory=list)  # videos that `export` skips, and that have no files
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read_trajectories(self, protocol: Protocol) -> dict[str, PredictedTrajectory]:
        return {
            name: join_trajectories([file.read_poses(protocol) for file in files])
            for name, files in self.trajectories.items()
        }
