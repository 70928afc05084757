"""Pose composer: relative poses between frames, from their camera-to-world poses."""

from numpy.typing import ArrayLike

from c3vd_build.core.poses import Trajectory, invert_pose
from c3vd_build.utils.types import Array


def compose_relative_pose(trajectory: Trajectory, target_frame: ArrayLike, source_frame: ArrayLike) -> Array:
    """Return `target_from_source`, which maps points in the source frame's camera to the target frame's camera.

    The frame numbers broadcast against each other. The result is ... x 4 x 4, in meters, and NaN for a lost pose.
    """
    target_from_world = invert_pose(trajectory.get_world_from_camera(target_frame))
    world_from_source = trajectory.get_world_from_camera(source_frame)
    target_from_source: Array = target_from_world @ world_from_source
    return target_from_source


def compose_triplet_poses(
    trajectory: Trajectory | None, prev_frame: int, curr_frame: int, next_frame: int
) -> tuple[Array, Array] | None:
    """Return `prev_from_curr` and `next_from_curr`, each 4 x 4, or None unless all three frames have a pose."""
    if trajectory is None or not trajectory.has_pose(prev_frame, curr_frame, next_frame):
        return None
    prev_from_curr, next_from_curr = compose_relative_pose(trajectory, [prev_frame, next_frame], curr_frame)
    return prev_from_curr, next_from_curr
