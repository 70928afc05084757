"""Batches in the form that monodepth2 and AF-SfMLearner expect. Needs `pip install torch`.

python scripts/examples/monodepth2_batches.py DATASET [--baseline-mm MM]

In their trainer, replace the dataset with `Monodepth2Dataset`. Lengths are in millimeters, which suits monodepth2's
depth range of 0.1 to 100. Its `compute_depth_losses` assumes KITTI's size and crop: remove those, or use `Scorer`.
"""

import argparse
from random import random, uniform

import numpy as np
import torch
from torch.nn.functional import avg_pool2d, grid_sample
from torch.utils.data import DataLoader, Dataset

from c3vd_build import TripletDataset, flip

SIDES = {-1: "prev", 0: "curr", 1: "next"}  # by monodepth2's frame ID


class Monodepth2Dataset(Dataset):
    """`options` are those of `TripletDataset`. The networks need a `size` whose sides are multiples of 32."""

    def __init__(self, path, split="train", size=(320, 256), scale_count=4, is_train=True, **options):
        columns = ["rgb_prev", "rgb_curr", "rgb_next", "depth"]
        self.triplets = TripletDataset(path, split, size=size, crop=True, columns=columns, **options)
        if not self.triplets[0]["K"].any():
            raise ValueError(
                f"{path} has the fisheye view. Derive a pinhole view: c3vd-build {path} NEW --view pinhole"
            )
        self.scale_count = scale_count
        self.is_train = is_train

    def __len__(self):
        return len(self.triplets)

    def __getitem__(self, index):
        item = self.triplets[index]
        if self.is_train and random() < 0.5:
            item = flip(item)
        gains = torch.ones(3, 1, 1)  # a color jitter that the three frames share
        if self.is_train and random() < 0.5:
            gains = gains.uniform_(0.95, 1.05) * uniform(0.8, 1.2)

        inputs = {"depth_gt": torch.from_numpy(item["depth"])[None] * 1000}
        for scale in range(self.scale_count):
            factor = 2**scale
            K = torch.eye(4)
            K[:2, :3] = torch.from_numpy(item["K"][:2]) / factor
            K[:2, 2] += (1 / factor - 1) / 2  # pixel centers have integer coordinates at every scale
            inputs["K", scale], inputs["inv_K", scale] = K, K.inverse()
            for frame_id, side in SIDES.items():
                color = avg_pool2d(torch.from_numpy(item[f"rgb_{side}"]).permute(2, 0, 1) / 255, factor)
                inputs["color", frame_id, scale] = color
                inputs["color_aug", frame_id, scale] = (color * gains).clamp(max=1)
        for frame_id in (-1, 1):  # not a monodepth2 key: the ground truth of its output ("cam_T_cam", 0, frame_id)
            pose = item[f"pose_curr2{SIDES[frame_id]}"].astype(np.float32)
            pose[:3, 3] *= 1000
            inputs["pose_gt", frame_id] = torch.from_numpy(pose)
        return inputs


def compute_photometric_loss(batch, frame_id, depth, neighbor_from_center):
    """Return the mean absolute difference between the center frame and a neighbor that is warped into it."""
    height, width = depth.shape[2:]
    v, u = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    pixels = torch.stack([u, v, torch.ones_like(u)]).flatten(1).float()
    points = batch["inv_K", 0][:, :3, :3] @ pixels * depth.flatten(2)
    projection = batch["K", 0] @ neighbor_from_center
    x, y, z = (projection[:, :3, :3] @ points + projection[:, :3, 3:]).unflatten(2, (height, width)).unbind(1)
    grid = torch.stack([x / (width - 1), y / (height - 1)], -1) / z.clamp(min=1e-3)[..., None] * 2 - 1
    warped = grid_sample(batch["color", frame_id, 0], grid, align_corners=True)
    valid = (depth[:, 0] > 0) & (z > 0) & (grid.abs() <= 1).all(-1)
    return (warped - batch["color", 0, 0]).abs().mean(1)[valid].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--baseline-mm", type=float, default=1, help="the camera translation to each neighbor")
    arguments = parser.parse_args()

    dataset = Monodepth2Dataset(arguments.dataset, baseline_mm=arguments.baseline_mm, require=["depth", "pose"])
    batch = next(iter(DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2)))
    for key, tensor in batch.items():
        print(key, tuple(tensor.shape))
    for label, pose in (("the true pose", batch["pose_gt", -1]), ("the identity", torch.eye(4))):
        print(f"loss with {label}: {compute_photometric_loss(batch, -1, batch['depth_gt'], pose):.4f}")


if __name__ == "__main__":
    main()
