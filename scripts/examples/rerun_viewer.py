"""Browse a video with its trajectory and predictions in Rerun. Needs `pip install rerun-sdk`.

python scripts/examples/rerun_viewer.py DATASET VIDEO [PREDICTIONS] [--save FILE.rrd]

PREDICTIONS may have depth as VIDEO/NNNN.npy, and a TUM trajectory as VIDEO.txt. Both may have any scale.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import rerun as rr

from c3vd_build import FrameDataset


def log_frame(item):
    rr.set_time("frame", sequence=item["frame_idx"])
    if item["has_pose"]:
        world_from_camera = item["pose_cam2world"]
        rr.log("world/camera", rr.Transform3D(translation=world_from_camera[:3, 3], mat3x3=world_from_camera[:3, :3]))
    if item["K"].any():  # the fisheye view has no intrinsic matrix
        height, width = item["depth"].shape
        camera = rr.Pinhole(image_from_camera=item["K"], width=width, height=height, image_plane_distance=0.005)
        rr.log("world/camera/image", camera)
    rr.log("world/camera/image/rgb", rr.Image(item["rgb"]))
    rr.log("world/camera/image/true_depth", rr.DepthImage(item["depth"], meter=1))


def log_predicted_depth(item, path):
    """Log the prediction after median scaling, and its abs_rel."""
    true_m, valid = item["depth"], item["valid"]
    predicted = cv2.resize(np.load(path).squeeze().astype(np.float32), true_m.shape[::-1])
    predicted_m = predicted * np.median(true_m[valid]) / np.median(predicted[valid])
    rr.log("world/camera/image/predicted_depth", rr.DepthImage(predicted_m, meter=1))
    rr.log("abs_rel", rr.Scalars(np.mean(np.abs(predicted_m - true_m)[valid] / true_m[valid])))


def log_predicted_trajectory(true_positions_m, path, fps):
    """Log the predicted positions after a similarity alignment to `true_positions_m`, which is keyed by frame."""
    positions = {round(row[0] * fps): row[1:4] for row in np.loadtxt(path)}
    frames = sorted(positions.keys() & true_positions_m.keys())
    predicted = np.array([positions[frame] for frame in frames])
    true_m = np.array([true_positions_m[frame] for frame in frames])
    transform, scale = cv2.estimateAffine3D(predicted, true_m, force_rotation=True)
    aligned_m = scale * predicted @ transform[:, :3].T + transform[:, 3]
    rr.log("world/predicted_trajectory", rr.LineStrips3D([aligned_m], colors=(255, 128, 0)), static=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("video")
    parser.add_argument("predictions", nargs="?", type=Path)
    parser.add_argument("--pose-fps", type=float, default=29.97, help="frames per second of the TUM timestamps")
    rr.script_add_args(parser)
    arguments = parser.parse_args()
    frames = FrameDataset(arguments.dataset, split=None, videos=[arguments.video], columns=["rgb", "depth"])
    video_name = frames.index[0][0]
    if video_name != frames.index[-1][0]:
        parser.error(f"{arguments.video} matches several videos; expected one.")
    rr.script_setup(arguments, "c3vd")

    predictions = arguments.predictions
    true_positions_m = {}
    for item in frames:
        log_frame(item)
        if item["has_pose"]:
            true_positions_m[item["frame_idx"]] = item["pose_cam2world"][:3, 3]
        depth_path = predictions and predictions / video_name / f"{item['frame_idx']:04d}.npy"
        if depth_path and depth_path.exists() and item["valid"].any():
            log_predicted_depth(item, depth_path)

    if true_positions_m:
        rr.log("world/true_trajectory", rr.LineStrips3D([list(true_positions_m.values())]), static=True)
        if predictions and (trajectory_path := predictions / f"{video_name}.txt").exists():
            log_predicted_trajectory(true_positions_m, trajectory_path, arguments.pose_fps)
    rr.script_teardown(arguments)


if __name__ == "__main__":
    main()
