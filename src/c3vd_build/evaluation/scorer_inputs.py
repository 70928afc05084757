"""`Scorer.inputs`: what a model may see of the scored frames."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TypedDict, overload

import numpy as np

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.core.cameras import MatrixCamera
from c3vd_build.core.resampling import Resizer
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.utils.types import Array

_get_resizer = lru_cache(maxsize=4)(Resizer)


class ScorerInput(TypedDict):
    """The model input for one frame, without ground truth."""

    sequence: str
    frame_idx: int
    rgb: Array  # (H, W, 3) uint8, cropped by the protocol and then resized to `size`
    K: Array  # (3, 3) float32 intrinsics of that image, in pixels; zeros for the fisheye view


class ScorerInputs:
    """The scored frames in order, as a map-style dataset for a PyTorch DataLoader. A slice gives a list of items.

    Attributes:
        index: The (video name, frame index) of each item.
    """

    def __init__(self, truth: GroundTruth, protocol: Protocol) -> None:
        self._videos = {name: video.stored for name, video in truth.videos.items()}
        self._protocol = protocol
        self.index = [
            (name, frame)
            for name, video in truth.videos.items()
            for frame in sorted({*video.depth_frames, *video.posed_frames})
        ]

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[ScorerInput]:
        return (self._load_item(name, frame) for name, frame in self.index)

    @overload
    def __getitem__(self, index: int) -> ScorerInput: ...

    @overload
    def __getitem__(self, index: slice) -> list[ScorerInput]: ...

    def __getitem__(self, index: int | slice) -> ScorerInput | list[ScorerInput]:
        if isinstance(index, slice):
            return [self._load_item(name, frame) for name, frame in self.index[index]]
        return self._load_item(*self.index[index])

    def _load_item(self, name: str, frame: int) -> ScorerInput:
        video = self._videos[name]
        camera = self._protocol.crop_camera(video.camera)
        crop_size = (camera.width, camera.height)
        size = self._protocol.input_size or crop_size
        intrinsics = np.zeros((3, 3), np.float32)
        if video.camera_setup.view:
            crop_intrinsics = video.camera_setup.view.matrix
            crop_intrinsics[:2, 2] -= (camera.left, camera.top)
            intrinsics[:] = MatrixCamera(*crop_size, crop_intrinsics).resized(*size).K
        rgb = camera.crop_image(video.read_pixels(COLOR, frame))
        rgb = _get_resizer(crop_size, size, camera.focal_px).resample_color(rgb)
        return {"sequence": name, "frame_idx": frame, "rgb": rgb, "K": intrinsics}
