"""Save predictions in the formats that published methods use."""

import numpy as np

from support.optional_imports import import_test_library

OPENGL_FROM_OPENCV = np.diag([1, -1, -1, 1])


def load_depth_stack(prediction_directory):
    return np.array([np.load(path) for path in sorted(prediction_directory.glob("*/*"))])


def create_frame_writer(name_template, write_frame):
    """Return a function of (directory, stack) that calls `write_frame(path, image)` for each layer."""

    def write_frames(directory, stack):
        for frame_index, image in enumerate(stack):
            path = directory / name_template.format(frame_index)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_frame(path, image)

    return write_frames


def compute_curr2next(poses):
    """Return relative poses as in the column pose_curr2next."""
    return np.linalg.inv(poses[1:]) @ poses[:-1]


def convert_to_millimeters(poses_m):
    poses_mm = poses_m.copy()
    poses_mm[:, :3, 3] *= 1000
    return poses_mm


def write_colmap_model(directory, poses, method_name):
    """Write `poses` in shuffled order to sparse/0, through pycolmap's `write_text` or `write_binary`."""
    pycolmap = import_test_library("pycolmap")
    model = pycolmap.Reconstruction()
    model.add_camera_with_trivial_rig(pycolmap.Camera(model="PINHOLE", width=8, height=8, params=[1] * 4, camera_id=1))
    for image_id, frame in enumerate(np.random.default_rng(0).permutation(len(poses)), 1):
        points = np.ones((frame % 3 * 4, 2))
        image = pycolmap.Image(name=f"cam0/frame_{frame:04d}.png", keypoints=points, camera_id=1, image_id=image_id)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(poses[frame])[:3]))
    (directory / "sparse/0").mkdir(parents=True)
    getattr(model, method_name)(directory / "sparse/0")
