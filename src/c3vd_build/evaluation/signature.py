"""Signatures, which record how a table was scored. Two tables are comparable exactly when theirs are equal."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from c3vd_build.config.options import Alignment
from c3vd_build.evaluation.depth.scoring import FrameScore
from c3vd_build.evaluation.ground_truth import FramesByVideo, GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.evaluation.surface import SURFACE_RULES
from c3vd_build.utils.text import format_count

SCORING_VERSION = 2  # increment whenever the same predictions and ground truth give different scores

_FIELD_SEPARATOR = " | "
_FULL_COVERAGE_FRACTION = 0.99  # from this fraction of scored pixels on, the `scored` field is omitted
_POSE_QUANTUM = np.array([1e-4, 1e-4, 1e-4, 1e-5])  # per column of a 3 x 4 pose: rotation, and translation in meters
_QUANTIZATION_OFFSET = 1 / math.pi  # irrational, so that no decimal value of a pose file lies on a bin edge


class FieldDifference(NamedTuple):
    """A field in which two signatures differ. A value is None if that signature lacks the field."""

    key: str
    value: str | None
    other_value: str | None


@dataclass(frozen=True, kw_only=True)
class Signature:
    """The settings and the ground truth that determine a table's scores.

    `str(signature)` is the saved form, `key:value | key:value`, without the fields that are None. The keys are the
    field names with hyphens, so results of other releases depend on these names and on their order.
    """

    view: str | None = None
    size: str | None = None  # of the ground truth, followed by the crop
    resized_from: str | None = None  # sizes of the intermediate datasets
    split: str | None = None  # with its video and frame counts
    partial: str | None = None  # "yes" for a result of only the frames that were added to a Scorer
    from_train: str | None = None  # counts of the stored training frames that a config moved into that split
    step: str | None = None  # the greatest common divisor of the scored frame indices
    held_out: str | None = None  # START::STEP
    covers: str | None = None
    mask: str | None = None
    scored: str | None = None  # percentage of the valid pixels
    resize: str | None = None
    align: str | None = None
    clip: str | None = None
    rules: str | None = None  # SURFACE_RULES
    unknown_fields: tuple[tuple[str, str], ...] = ()  # (key, value) pairs that another release wrote
    scoring: str | None = None  # SCORING_VERSION
    truth: str | None = None  # digest of the ground truth

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a saved signature. Unknown and repeated keys are kept, so that they take part in comparisons."""
        unused_names = {_format_key(field.name): field.name for field in fields(cls) if field.name != "unknown_fields"}
        values = {}
        unknown_fields = []
        for field_text in filter(None, text.split(_FIELD_SEPARATOR)):
            key, _, value = field_text.partition(":")
            if name := unused_names.pop(key, None):
                values[name] = value
            else:
                unknown_fields.append((key, value))
        return cls(**values, unknown_fields=tuple(unknown_fields))

    def __str__(self) -> str:
        return _FIELD_SEPARATOR.join(f"{key}:{value}" for key, value in self._list_items())

    def find_differences(self, other: Signature) -> list[FieldDifference]:
        """Return the fields whose values differ, starting with those that `other` has."""
        values = dict(self._list_items())
        other_values = dict(other._list_items())
        pairs = [FieldDifference(key, values.get(key), other_values.get(key)) for key in other_values | values]
        return [pair for pair in pairs if pair.value != pair.other_value]

    def _list_items(self) -> list[tuple[str, str]]:
        items: list[tuple[str, str]] = []
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "unknown_fields":
                items += value
            elif value is not None:
                items.append((_format_key(field.name), value))
        return items


def create_depth_signature(
    truth: GroundTruth,
    protocol: Protocol,
    videos: Sequence[GroundTruthVideo],
    alignments: Sequence[Alignment],
    scores: Mapping[str, Sequence[FrameScore]],
) -> Signature:
    """Return the signature of the depth scores of `videos` under `alignments`. `scores` is keyed by video name."""
    settings = protocol.scoring
    frames_by_video = {video.name: video.depth_frames or _get_frames_without_depth(video) for video in videos}
    digest_input = []
    for video in videos:
        poses = _quantize_poses(video, frames_by_video[video.name])
        depth_checksums = [score.truth_checksum for score in scores.get(video.name, ())]
        digest_input.append([*poses, *_list_camera_parameters(video), depth_checksums])

    frame_scores = [score for video_scores in scores.values() for score in video_scores if score.metrics]
    coverages = {score.resize_info.covers for score in frame_scores}
    has_far_depth = truth.manifest.settings.view == "fisheye"  # a pinhole view stores it as invalid
    mask = "valid+far" if settings.score_far and has_far_depth else "valid"
    if settings.skip_nonpositive:
        mask += "-positive"

    signature = _create_base_signature(truth, frames_by_video, digest_input)
    return replace(
        _add_view_fields(signature, truth, videos, settings.crop),
        covers="+".join(sorted(coverages)) if coverages - {"view"} else None,
        mask=mask,
        scored=_format_scored_percentage(frame_scores, alignments[0]),
        resize=_format_resize_mode(protocol, frame_scores),
        align="+".join(_format_alignment(protocol, alignment) for alignment in alignments),
        clip="{:.9g}-{:.9g}mm".format(*settings.clip_mm),
    )


def create_image_signature(truth: GroundTruth, protocol: Protocol) -> Signature:
    """Return the signature of the image scores, which depend on no depth setting but the crop."""
    videos = truth.videos_with_held_out_frames
    digest_input = [
        [*_quantize_poses(video, video.held_out_frames), *_list_camera_parameters(video)] for video in videos
    ]
    signature = _create_base_signature(truth, {video.name: video.held_out_frames for video in videos}, digest_input)
    return _add_view_fields(signature, truth, videos, protocol.scoring.crop)


def create_pose_signature(truth: GroundTruth) -> Signature:
    """Return the signature of the pose scores, which depend on neither the view nor the depth settings."""
    videos = truth.videos_with_poses
    digest_input = [[*_quantize_poses(video, video.posed_frames), video.stored.entry.jumps] for video in videos]
    return _create_base_signature(truth, {video.name: video.posed_frames for video in videos}, digest_input)


def create_surface_signature(truth: GroundTruth) -> Signature:
    """Return the signature of the surface scores. The view determines which part of the mesh must be reconstructed."""
    videos = truth.videos_with_mesh
    digest_input = [
        [*_quantize_poses(video, video.posed_frames), *_list_camera_parameters(video), _read_mesh_checksum(video)]
        for video in videos
    ]
    signature = _create_base_signature(truth, {video.name: video.posed_frames for video in videos}, digest_input)
    return replace(_add_view_fields(signature, truth, videos, crop=None), rules=SURFACE_RULES)


def _create_base_signature(
    truth: GroundTruth, frames_by_video: FramesByVideo, digest_input: list[list[object]]
) -> Signature:
    """Return the fields that every task has. The repr of `digest_input` is hashed: use only lists, str and int.

    They describe the scored frames, not the options or patterns that selected them.
    """
    training_frames = truth.find_moved_training_frames(frames_by_video)
    counted_frames = frames_by_video.values()
    if truth.held_out:  # the step of the frames that positions count
        counted_frames = {name: truth.videos[name].scene_frames for name in frames_by_video}.values()
    step = math.gcd(*(frame for frames in counted_frames for frame in frames))
    return Signature(
        split=f"{'+'.join(truth.list_splits(frames_by_video))}({_format_counts(frames_by_video)})",
        partial="yes" if truth.is_partial else None,
        from_train=_format_counts(training_frames) if training_frames else None,
        step=str(step) if step > 1 else None,
        held_out=str(truth.held_out) if truth.held_out else None,
        scoring=str(SCORING_VERSION),
        truth=hashlib.sha256(repr(digest_input).encode()).hexdigest()[:8],
    )


def _add_view_fields(
    signature: Signature, truth: GroundTruth, videos: Sequence[GroundTruthVideo], crop: tuple[int, int, int, int] | None
) -> Signature:
    view: str = truth.manifest.settings.view
    if view == "pinhole":
        fovs_degrees = {pinhole.fov_degrees for video in videos if (pinhole := video.stored.camera_setup.view)}
        view += "-" + "+".join(f"{fov:g}" for fov in sorted(fovs_degrees))

    sizes = {(video.stored.camera.width, video.stored.camera.height) for video in videos}
    size = _format_sizes(sizes)
    if crop and any(crop != (0, 0, width - 1, height - 1) for width, height in sizes):
        size += "-crop-{}-{}-{}-{}".format(*crop)

    resize_chains = set()
    for video in videos:
        chain = "-".join(f"{width}x{height}" for width, height in video.stored.entry.resized_from)
        resize_chains.add(chain or "raw")
    resized_from = "+".join(sorted(resize_chains)) if resize_chains - {"raw"} else None
    return replace(signature, view=view, size=size, resized_from=resized_from)


def _get_frames_without_depth(video: GroundTruthVideo) -> list[int]:
    return video.posed_frames if video.added_frames else video.image_frames


def _format_key(field_name: str) -> str:
    return field_name.replace("_", "-")


def _format_counts(frames_by_video: FramesByVideo) -> str:
    frame_count = sum(map(len, frames_by_video.values()))
    return f"{format_count(len(frames_by_video), 'video')}, {frame_count} frames"


def _format_sizes(sizes: Iterable[tuple[int, int]]) -> str:
    return "+".join(f"{width}x{height}" for width, height in sorted(set(sizes)))


def _format_resize_mode(protocol: Protocol, frame_scores: Sequence[FrameScore]) -> str:
    if protocol.scoring.resize == "truth":  # the prediction's size then determines which pixels are scored
        sizes = _format_sizes(score.resize_info.size for score in frame_scores)
        return f"truth-to-{sizes or 'none'}"
    return protocol.scoring.resize


def _format_alignment(protocol: Protocol, alignment: Alignment) -> str:
    # A scale and shift fitted in inverse depth give different scores than those fitted in depth.
    if alignment.endswith("scale-shift") and protocol.is_inverse:
        return f"{alignment}-inverse"
    return alignment


def _format_scored_percentage(frame_scores: Sequence[FrameScore], alignment: Alignment) -> str | None:
    """Return the mean percentage of scored pixels, rounded down to 0.1, or None if nearly all were scored."""
    fraction = np.mean([score.metrics[alignment]["scored"] for score in frame_scores]) if frame_scores else 1
    if fraction < _FULL_COVERAGE_FRACTION:
        return f"{math.floor(1000 * fraction + 1e-6) / 10:g}%"
    return None


def _quantize_poses(video: GroundTruthVideo, frames: list[int]) -> list[object]:
    """Return the video's name, `frames` and their poses, quantized because the last bits depend on the machine."""
    trajectory = video.stored.trajectory
    posed_frames = list(filter(video.stored.has_pose, frames))
    poses = trajectory.get_world_from_camera(posed_frames)[:, :3] if trajectory else np.empty((0, 3, 4))
    quantized_poses = np.floor(poses / _POSE_QUANTUM + _QUANTIZATION_OFFSET).astype("<i8")
    return [video.name, frames, quantized_poses.tobytes().hex()]


def _list_camera_parameters(video: GroundTruthVideo) -> list[object]:
    """Return the parameters that determine the pixels, since a pinhole view's pixels depend on the machine."""
    setup = video.stored.camera_setup
    parameters = list(astuple(setup.fisheye))
    if setup.view:
        parameters += [*astuple(setup.view), video.stored.entry.resampling]
    return [f"{parameter + 0.0:.9g}" for parameter in parameters]  # adding 0.0 turns -0.0 into 0.0


def _read_mesh_checksum(video: GroundTruthVideo) -> str:
    """Return the gzip trailer, which holds the content's CRC and length whichever library compressed it."""
    assert video.stored.entry.mesh
    return (video.stored.root / video.stored.entry.mesh.path).read_bytes()[-8:].hex()
