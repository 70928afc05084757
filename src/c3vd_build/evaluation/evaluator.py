"""Assembling the scores of all tasks into a result, and writing the optional output files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, cast

from c3vd_build.evaluation.depth.scoring import ScoredDepth, build_depth_table
from c3vd_build.evaluation.depth.validation import validate_outlier_videos, validate_unit
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.image.scoring import ImageScoresByVideo, build_image_table
from c3vd_build.evaluation.pose.metrics import TrajectoryScore, build_pose_table, list_pose_notes, score_trajectory
from c3vd_build.evaluation.pose.timestamps import validate_timestamps
from c3vd_build.evaluation.pose.validation import list_tracking_warnings, validate_pose_convention, validate_pose_unit
from c3vd_build.evaluation.predictions.trajectory_io import PredictedTrajectory
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.report import write_csv, write_report
from c3vd_build.evaluation.result import Result, SurfaceScores, average_metrics
from c3vd_build.evaluation.signature import (
    create_depth_signature,
    create_image_signature,
    create_pose_signature,
    create_surface_signature,
)
from c3vd_build.utils.text import format_count, format_list


class ScoredTrajectories(NamedTuple):
    """The trajectory scores by video name, and their notes and warnings for the result."""

    scores: dict[str, TrajectoryScore]
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Evaluator:
    """The ground truth, the protocol and the output files of one evaluation."""

    truth: GroundTruth
    protocol: Protocol
    report_path: Path | None
    csv_path: Path | None
    is_default_alignment: bool  # whether neither the caller nor the [evaluate] table sets `align`

    def score_trajectories(self, trajectories: Mapping[str, PredictedTrajectory]) -> ScoredTrajectories:
        """Validate and score the trajectories, which are keyed by video name."""
        # The timestamps come first, since the conventions are compared on their frames.
        warnings = validate_timestamps(self.truth, self.protocol, trajectories)
        warnings += validate_pose_convention(self.truth, self.protocol, trajectories)
        scores = {
            name: score_trajectory(self.truth.videos[name], trajectory, self.protocol)
            for name, trajectory in trajectories.items()
        }
        warnings += validate_pose_unit(self.protocol, trajectories, scores)
        warnings += list_tracking_warnings(scores)
        return ScoredTrajectories(scores, list_pose_notes(scores), warnings)

    def build_result(
        self,
        depth: ScoredDepth | None,
        trajectories: ScoredTrajectories,
        surface_scores: dict[str, SurfaceScores],
        *,
        image_scores: ImageScoresByVideo = MappingProxyType({}),
        notes: Sequence[str],
        warnings: Sequence[str],
    ) -> Result:
        """Assemble the result, and write the CSV and the report if they were requested."""
        truth, protocol = self.truth, self.protocol
        if depth:
            unit_validation = validate_unit(truth, protocol, depth, is_default_alignment=self.is_default_alignment)
            video_warnings = validate_outlier_videos(truth, protocol, depth)
            protocol = replace(protocol, alignments=unit_validation.alignments)
            depth = depth.select_alignments(protocol.alignments)
            warnings = [*warnings, *unit_validation.warnings, *video_warnings]
        trajectory_scores = trajectories.scores
        depth_scores = depth.scores if depth else {}
        videos = list(truth.videos.values())
        signature = create_depth_signature(truth, protocol, videos, protocol.alignments, depth_scores)
        truth_notes = truth.list_notes(is_depth_scored=bool(depth), is_pose_scored=bool(trajectory_scores))
        result: Result = {
            "signature": str(signature),
            "signatures": {},
            "notes": [*truth_notes, *notes, *trajectories.notes],
            "warnings": [*truth.list_warnings(), *warnings, *trajectories.warnings],
        }
        if depth:
            self._add_depth_tables(result, protocol, depth)
        if image_scores:
            result["image"] = build_image_table(image_scores)
            result["signatures"]["image"] = str(create_image_signature(truth, protocol))
        if trajectory_scores:
            result["pose"] = build_pose_table(trajectory_scores)
            result["signatures"]["pose"] = str(create_pose_signature(truth))
        if surface_scores:
            self._add_surface_table(result, surface_scores)
        if self.csv_path:
            write_csv(self.csv_path, truth, depth_scores, trajectory_scores, image_scores)
        if self.report_path:
            write_report(self.report_path, result, truth, protocol, depth, trajectory_scores, image_scores)
        return result

    def _add_depth_tables(self, result: Result, protocol: Protocol, depth: ScoredDepth) -> None:
        truth, scores = self.truth, depth.scores
        result["depth"] = {alignment: build_depth_table(truth, scores, alignment) for alignment in protocol.alignments}
        result["signatures"]["depth"] = {
            alignment: str(create_depth_signature(truth, protocol, truth.videos_with_depth, [alignment], scores))
            for alignment in protocol.alignments
        }
        if empty_count := sum(not score.metrics for video_scores in scores.values() for score in video_scores):
            count = format_count(empty_count, "frame")
            result["notes"].append(f"Excluded from the means (no valid ground-truth pixel): {count}.")

    def _add_surface_table(self, result: Result, scores: dict[str, SurfaceScores]) -> None:
        over_videos = cast(SurfaceScores, average_metrics(list(scores.values())))
        result["surface"] = {"over_videos": over_videos, "videos": scores}
        result["signatures"]["surface"] = str(create_surface_signature(self.truth))
        if unscored_names := [name for name in self.truth.videos if name not in scores]:
            result["notes"].append(f"Not scored (no ground-truth mesh): {format_list(unscored_names)}.")
