"""Scoring rendered color images against the held-out frames, and averaging the scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import cast

from c3vd_build.catalog.colonoscope import create_field_mask
from c3vd_build.catalog.modalities import COLOR
from c3vd_build.errors import BadInput, IncompatibleDatasetError
from c3vd_build.evaluation.batches import FrameBatch, choose_batch_size, map_batches
from c3vd_build.evaluation.ground_truth import GroundTruth
from c3vd_build.evaluation.image.metrics import compute_image_metrics
from c3vd_build.evaluation.predictions.image_io import read_color_image
from c3vd_build.evaluation.predictions.layouts import Layout
from c3vd_build.evaluation.protocol import CroppedCamera, Protocol
from c3vd_build.evaluation.result import ImageFrameScore, ImageTable, build_mean_table
from c3vd_build.loaders.video import StoredVideo
from c3vd_build.storage.manifest import CameraSetup
from c3vd_build.utils.types import Array, ProgressCallback

RenderPaths = Mapping[str, Mapping[int, Path]]  # by video name and frame index
ImageScoresByVideo = Mapping[str, Sequence[ImageFrameScore]]

_MIN_PIXELS_PER_WORKER = 32 * 512 * 512


class ImageReader:
    """Reads one video's renders and true images, restricted to the protocol's crop."""

    def __init__(self, video: StoredVideo, protocol: Protocol, layout: Layout | None) -> None:
        self._video = video
        self._camera = protocol.crop_camera(video.camera)
        self._layout = layout
        self.mask = _compute_scored_mask(video.camera_setup, self._camera)

    def read_truth(self, frame: int) -> Array:
        return self._camera.crop_image(self._video.read_pixels(COLOR, frame))

    def read_render(self, path: Path) -> Array:
        """Read a render of the whole view or of the crop. Raise BadInput if it has another size."""
        render = read_color_image(path)
        height, width = render.shape[:2]
        view, crop = self._video.camera, self._camera
        if (width, height) == (view.width, view.height):
            return crop.crop_image(render)
        if (width, height) == (crop.width, crop.height):
            return render
        crop_text = "" if crop.is_uncropped else f", or {crop.width} x {crop.height} px for the protocol's crop"
        hint = "Render at that size. If these files are not renders, move them away."
        raise BadInput(
            f"{path} is {width} x {height} px, expected {view.width} x {view.height} px{crop_text}. "
            "Renders are not resized, since that would change their scores.",
            self._layout.size_hint if self._layout else hint,
        )


@dataclass(frozen=True)
class _Batch(FrameBatch):
    paths: list[Path]
    protocol: Protocol
    layout: Layout | None


def score_renders(
    truth: GroundTruth,
    protocol: Protocol,
    paths: RenderPaths,
    layouts: Mapping[str, Layout],
    progress: ProgressCallback,
) -> ImageScoresByVideo:
    """Score the render of each held-out frame. `layouts` is keyed by video name."""
    batches = [
        _Batch(
            video.stored,
            list(frames),
            [paths[video.name][frame] for frame in frames],
            protocol,
            layouts.get(video.name),
        )
        for video in truth.videos_with_held_out_frames
        for frames in batched(video.held_out_frames, choose_batch_size(len(video.held_out_frames)), strict=False)
    ]
    return map_batches(_score_batch, batches, progress, _MIN_PIXELS_PER_WORKER)


def build_image_table(scores: ImageScoresByVideo) -> ImageTable:
    """Average the metrics over frames, over videos and per video."""
    rows_by_video = {name: [score.metrics for score in video_scores] for name, video_scores in scores.items()}
    return cast(ImageTable, build_mean_table(rows_by_video))


def _score_batch(batch: _Batch) -> list[ImageFrameScore]:
    reader = ImageReader(batch.video, batch.protocol, batch.layout)
    return [
        ImageFrameScore(frame, compute_image_metrics(reader.read_render(path), reader.read_truth(frame), reader.mask))
        for frame, path in zip(batch.frames, batch.paths, strict=True)
    ]


@lru_cache(maxsize=4)
def _compute_scored_mask(camera_setup: CameraSetup, camera: CroppedCamera) -> Array | None:
    """Return an H x W mask of the crop that is False at empty pixels and dark corners, or None if it has neither."""
    field_mask = create_field_mask(camera_setup.fisheye)
    if not field_mask.has_empty_pixels(camera_setup.camera):
        return None
    mask = camera.crop_image(field_mask.compute_filled_mask(camera_setup.camera))
    if not mask.any():
        raise IncompatibleDatasetError("The protocol's crop contains only empty pixels, so no render can be scored.")
    return mask
