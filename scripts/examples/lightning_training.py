"""Supervised depth training under Lightning, with validation on two ranks. Needs `pip install lightning`.

python scripts/examples/lightning_training.py DATASET [--epochs N] [--devices N]
"""

import argparse
from random import random, uniform

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate

from c3vd_build import FrameDataset, Scorer, augment, flip

SIZE = (80, 64)


class DepthModel(lightning.LightningModule):
    def __init__(self, scorer):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 1, 1))
        self.scorer = scorer

    def forward(self, rgb):
        """Map (N, H, W, 3) uint8 images to (N, H, W) depth in meters, which starts near 18 mm."""
        padded = torch.nn.functional.pad(rgb.permute(0, 3, 1, 2) / 255, (1, 1, 1, 1), mode="replicate")
        return (self.network(padded)[:, 0] - 4).exp()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def training_step(self, batch):
        valid = batch["valid"]
        return (self(batch["rgb"])[valid] / batch["depth"][valid]).log().abs().mean()

    def validation_step(self, batch):
        self.scorer.add(batch["sequence"], batch["frame_idx"], depth=self(batch["rgb"]))

    def on_validation_epoch_end(self):
        if dist.is_initialized():
            scorers = [None] * dist.get_world_size()
            dist.all_gather_object(scorers, self.scorer)
            self.scorer.merge(*scorers)
        # The sanity check and limit_val_batches add only some of the frames.
        scores = self.scorer.result(partial=True)["depth"]["none"]["over_frames"]
        self.scorer.reset()
        self.log("val_abs_rel", scores["abs_rel"], sync_dist=True)
        self.print(f"abs_rel of {scores['frames']} frames: {scores['abs_rel']:.6f}")


def collate_augmented(items):
    items = [flip(item) if random() < 0.5 else item for item in items]
    return default_collate([augment(item, roll_degrees=uniform(-30, 30), zoom=uniform(1, 1.2)) for item in items])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=2)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    frames = FrameDataset(arguments.dataset, "train", columns=["rgb", "depth"], require=["depth"], size=SIZE)
    scorer = Scorer(arguments.dataset, "val", size=SIZE, align="none")
    trainer = lightning.Trainer(max_epochs=arguments.epochs, devices=arguments.devices)
    trainer.fit(
        DepthModel(scorer),
        DataLoader(frames, batch_size=4, shuffle=True, collate_fn=collate_augmented),
        DataLoader(scorer.inputs, batch_size=2),
    )


if __name__ == "__main__":
    main()
