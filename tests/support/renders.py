"""Simulate the runs of EndoGSLAM and 3D Gaussian splatting on exported scenes, and compute reference image scores."""

import cv2
import numpy as np
from PIL import Image

from support.constants import TEST_VIDEO
from support.files import read_rows


def read_true_images(dataset_directory, video=TEST_VIDEO):
    """Map each frame index of `video` to its H x W x 3 color image."""
    return {row["frame_idx"]: np.array(row["rgb"]) for row in read_rows(dataset_directory, video)}


def add_noise(image, sigma=2, seed=0):
    noise = np.random.default_rng(seed).normal(0, sigma, image.shape)
    return np.rint(image + noise).clip(0, 255).astype(np.uint8)


def compute_reference_psnr(render, truth):
    return 10 * np.log10(255**2 / np.mean((render.astype(float) - truth) ** 2))


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def simulate_endogslam(scene_directory, output_directory, sigma=2):
    """Write EndoGSLAM's files for an `endogslam` scene, with depth 10% too large. Return each render's PSNR."""
    eval_directory = output_directory / "eval"
    color_paths, depth_paths = (sorted((scene_directory / name).iterdir()) for name in ("color", "depth"))
    psnrs = []
    for position in range(7, len(color_paths), 8):
        truth = np.array(Image.open(color_paths[position]))
        render = add_noise(truth, sigma, seed=position)
        psnrs.append(compute_reference_psnr(render, truth))
        depth_mm = 1.1 * cv2.imread(str(depth_paths[position]), cv2.IMREAD_UNCHANGED) / 2.55
        depth_codes = np.rint(depth_mm * 655.35).clip(0, 65535).astype(np.uint16)
        save_image(eval_directory / f"color/color_{position:04d}.png", render)
        save_image(eval_directory / f"depth/depth_{position:04d}.tiff", depth_codes)
        save_image(eval_directory / f"plots/{position:04d}.png", np.full((30, 70, 4), 255, np.uint8))

    world_from_cameras = np.loadtxt(scene_directory / "pose.txt", delimiter=",").reshape(-1, 4, 4).swapaxes(1, 2)
    true_poses = np.delete(np.linalg.inv(world_from_cameras) @ world_from_cameras[0], np.s_[7::8], axis=0)
    estimated_poses = true_poses.copy()
    estimated_poses[:, :3, 3] *= 1.25
    eval_directory.mkdir(parents=True, exist_ok=True)
    for name, poses in (("est_w2c.txt", estimated_poses), ("gt_train_w2c.txt", true_poses)):
        np.savetxt(eval_directory / name, poses.reshape(-1, 16).astype(np.float32), fmt="%.8g", delimiter=",")
    np.savez(output_directory / "params.npz", cam_trans=np.zeros((1, 3, 16)), gt_w2c_all_frames=true_poses)
    for name in ("config.py", "runtimes.txt", "means3D.ply"):
        (output_directory / name).write_text("not a prediction")
    return psnrs


def simulate_gaussian_splatting(scene_directory, output_directory, sigma=2, iteration=30000):
    """Write the files of `train.py --eval` and `render.py` for a `3dgs` scene. Return each test render's PSNR."""
    images = [np.array(Image.open(path)) for path in sorted((scene_directory / "images").iterdir())]
    training_images = [image for position, image in enumerate(images) if position % 8]
    psnrs = []
    for split, split_images in (("train", training_images), ("test", images[::8])):
        for index, image in enumerate(split_images):
            mask = image[..., 3] > 0 if image.shape[2] == 4 else np.ones(image.shape[:2], bool)
            truth = image[..., :3] * mask[..., None]
            render = add_noise(truth, sigma, seed=index)
            render[~mask] = 200  # no loss constrains empty pixels
            save_image(output_directory / f"{split}/ours_{iteration}/renders/{index:05d}.png", render)
            save_image(output_directory / f"{split}/ours_{iteration}/gt/{index:05d}.png", truth)
            if split == "test":
                psnrs.append(compute_reference_psnr(render[mask], truth[mask]))
    (output_directory / f"point_cloud/iteration_{iteration}").mkdir(parents=True)
    for name in ("cfg_args", "cameras.json", "input.ply", f"point_cloud/iteration_{iteration}/point_cloud.ply"):
        (output_directory / name).write_text("not a prediction")
    return psnrs
