"""Opening a raw video: selection of its copy, its calibration and its pose file."""

import hashlib
import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from posixpath import basename

import msgspec
import numpy as np

from c3vd_build.catalog.modalities import DEPTH, ImageKey
from c3vd_build.catalog.releases import REAL_RELEASES, UNKNOWN, V1, Release, find_release_by_lens
from c3vd_build.catalog.videos import VideoName, parse_video_name
from c3vd_build.core.cameras import Fisheye
from c3vd_build.errors import BadInput, SourceUnavailableError, format_option
from c3vd_build.sources.filesystems.base import File, FileSystem, find_size_error, read_file
from c3vd_build.sources.filesystems.zip import ZipFileSystem
from c3vd_build.sources.layout import FileRole, parse_pose_file_name
from c3vd_build.sources.raw.calibration import Calibration, parse_calibration
from c3vd_build.sources.raw.discovery import RawDirectory, VideoCopy
from c3vd_build.sources.raw.pose_file import (
    RawPoses,
    create_ambiguous_first_frame_error,
    find_first_frame_candidates,
    parse_poses,
    parse_tracked_poses,
)
from c3vd_build.sources.raw.video import RawMesh, RawVideo
from c3vd_build.utils.types import Array

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """The user's settings for a video, from this build or an earlier one, which take precedence over its files."""

    intrinsics: Fisheye | None = None
    first_frame: int | None = None
    fallback_first_frame: int | None = None  # from videos of the same group; used only if depth cannot decide

    @property
    def explicit_names(self) -> list[str]:
        """The names of the overrides that are set, as the manifest stores them."""
        values = {"intrinsics": self.intrinsics, "first_frame": self.first_frame}
        return [name for name, value in values.items() if value is not None]


class VideoOpener:
    """A thread-safe opener for the videos of one source, which reads each calibration file once."""

    def __init__(self) -> None:
        self._lens_cache: dict[str, Fisheye | BadInput] = {}
        self._lock = threading.Lock()

    def open_video(self, name: VideoName, copies: Sequence[VideoCopy], overrides: Overrides) -> RawVideo:
        """Open the most complete readable copy, without decoding an image. Raise BadInput if it is invalid."""
        readable_copies, notes = _rank_readable_copies(copies)
        directories = readable_copies[0]
        video_directory = directories[0]
        _logger.debug("%s: using the copy %s (%d found)", name.name, video_directory.location, len(copies))

        release = name.release or video_directory.infer_release() or UNKNOWN
        if overrides.intrinsics:
            calibration = Calibration(overrides.intrinsics, f"from {format_option('intrinsics')}", is_explicit=True)
        else:
            calibration = self._find_calibration(name, release, directories)
        _logger.debug("%s: calibration: %s", name.name, calibration.file_location or calibration.origin)
        if release is UNKNOWN and find_release_by_lens(calibration.lens) is V1:
            release = V1

        poses = _load_poses(name, directories, overrides)
        _logger.debug("%s: pose file: %s", name.name, poses.location if poses else "none")
        ignored_pose_file = None if poses else _find_pose_file_candidate(directories)
        if ignored_pose_file:
            notes.append(
                f"{ignored_pose_file} was ignored. If it contains this video's poses, "
                f"save it as pose.txt in {video_directory.location}."
            )

        image_errors = _find_image_errors(video_directory)
        return RawVideo(
            name=name,
            release=release,
            location=video_directory.location,
            filesystem=video_directory.filesystem,
            images=video_directory.images,
            image_errors=image_errors,
            fingerprint=_compute_fingerprint(video_directory, image_errors, calibration.lens, poses),
            mesh=_find_mesh(readable_copies),
            poses=poses,
            calibration=calibration,
            override_names=overrides.explicit_names,
            notes=notes,
            explained_missing=("pose",) if ignored_pose_file else (),
        )

    def _find_calibration(self, name: VideoName, release: Release, directories: list[RawDirectory]) -> Calibration:
        """Return the nearest calibration file that can apply to the video, else its release's built-in lens."""
        for directory in directories:
            # The file name of the video's release sorts first.
            files = sorted(
                directory.files_by_role[FileRole.CALIBRATION],
                key=lambda file: basename(file.path).lower() != release.calibration_file,
            )
            for file in files:
                lens = self._load_lens(directory.filesystem, file)
                # One release's file may be in an ancestor of both releases' videos, as v2's is in the archive.
                inherited_release = None if directory is directories[0] else find_release_by_lens(lens)
                if inherited_release and release in REAL_RELEASES and inherited_release is not release:
                    continue
                return Calibration(
                    lens,
                    origin=f"from {basename(file.path)}",
                    file_location=directory.filesystem.format_path(file.path),
                    is_provisional=inherited_release is not None and name.release is None,
                )
        return Calibration(release.lens, "built in", is_provisional=name.release is None)

    def _load_lens(self, filesystem: FileSystem, file: File) -> Fisheye:
        location = filesystem.format_path(file.path)
        with self._lock:
            if location not in self._lens_cache:
                try:
                    self._lens_cache[location] = parse_calibration(read_file(filesystem, file), location)
                except BadInput as error:
                    self._lens_cache[location] = error
        result = self._lens_cache[location]
        if isinstance(result, BadInput):
            raise result
        return result


def _rank_readable_copies(copies: Sequence[VideoCopy]) -> tuple[list[list[RawDirectory]], list[str]]:
    """Return the directories of each readable copy, the most complete first, and the notes about that choice."""
    readable_copies = []
    errors = []
    for copy in sorted(copies, key=lambda copy: len(copy.name_on_disk)):  # `name` before `name 2`
        try:
            readable_copies.append(copy.load_directories())
        except BadInput as error:
            errors.append(error)
    if not readable_copies:
        raise errors[0]

    def get_rank(directories: list[RawDirectory]) -> tuple[int, bool]:
        # On a tie, an extracted directory precedes a zip, because users make corrections there.
        return -directories[0].file_count, isinstance(directories[0].filesystem, ZipFileSystem)

    readable_copies.sort(key=get_rank)
    if len(copies) == 1:
        return readable_copies, []
    selected_directory = readable_copies[0][0]
    note = f"of {len(copies)} copies, used {selected_directory.location}, the most complete readable one."
    return readable_copies, [note, *map(str, errors)]


def _find_mesh(readable_copies: list[list[RawDirectory]]) -> RawMesh | None:
    # Users extract only the files that they need, so the mesh may be in another copy.
    for video_directory, *_ in readable_copies:
        for file in video_directory.files_by_role[FileRole.MESH]:
            if file.size:
                return RawMesh(video_directory.filesystem, file)
    return None


def _load_poses(name: VideoName, directories: list[RawDirectory], overrides: Overrides) -> RawPoses | None:
    """Return the video's poses, or None if it has no pose file."""
    filesystem, files = _find_pose_files(name, directories)
    if not files:
        return None
    location = filesystem.format_path(files[0].path)
    images = directories[0].images
    depth_frame_count = len(images[DEPTH.name])
    image_frames = [frame for files_by_frame in images.values() for frame in files_by_frame]
    frames = range(min(image_frames), max(image_frames) + 1)

    def read_matrices(file: File) -> Array:
        data = read_file(filesystem, file)
        file_location = filesystem.format_path(file.path)
        if depth_frame_count:
            return parse_poses(data, file_location)
        first_frame = min(frames.start, 1) if overrides.first_frame is None else overrides.first_frame
        return parse_tracked_poses(data, file_location, required_count=frames.stop - first_frame)

    try:
        matrices = read_matrices(files[0])
        candidates = find_first_frame_candidates(len(matrices), frames, location, overrides.first_frame)
    except BadInput as error:
        if depth_frame_count or isinstance(error, SourceUnavailableError):
            raise
        hint = "Without the pose file, the video is built with no poses."
        raise BadInput(error.message, f"{error.hint} {hint}" if error.hint else hint) from error

    for file in files[1:]:
        if not np.array_equal(matrices, read_matrices(file), equal_nan=True):
            raise BadInput(
                f"{location} and {filesystem.format_path(file.path)} contain different poses for one video.",
                "Remove one.",
            )
    # Validation needs two depth frames to select among the candidates.
    if len(candidates) > 1 and depth_frame_count < 2:
        if overrides.fallback_first_frame is None or overrides.fallback_first_frame not in candidates:
            raise create_ambiguous_first_frame_error(location, name)
        candidates = (overrides.fallback_first_frame,)
    return RawPoses(location, matrices, candidates)


def _find_pose_files(name: VideoName, directories: list[RawDirectory]) -> tuple[FileSystem, list[File]]:
    """Return the pose files nearest to the frames. A file in an ancestor directory must have the video's name."""
    video_directory = directories[0]
    for directory in directories:
        pose_files = directory.files_by_role[FileRole.POSE]
        matches = [file for file in pose_files if parse_pose_file_name(file.path) == name.name]
        if directory is video_directory:
            matches += [file for file in pose_files if basename(file.path).lower() == "pose.txt"]
        if matches:
            return directory.filesystem, sorted(matches, key=lambda file: file.path)
    if unmatched_files := video_directory.files_by_role[FileRole.POSE]:
        raise BadInput(
            f"{video_directory.filesystem.format_path(unmatched_files[0].path)} "
            f"does not match the video name {name.name}.",
            "If it contains this video's poses, rename it to pose.txt; otherwise remove it.",
        )
    return video_directory.filesystem, []


def _find_pose_file_candidate(directories: list[RawDirectory]) -> str | None:
    """Return a possible pose file in the video's directory or its nearest ancestor, unless it names a C3VD video."""
    for directory in directories[:2]:
        for file in (*directory.files_by_role[FileRole.POSE], *directory.files_by_role[FileRole.POSE_CANDIDATE]):
            if not parse_video_name(parse_pose_file_name(file.path) or "").is_c3vd:
                return directory.filesystem.format_path(file.path)
    return None


def _find_image_errors(directory: RawDirectory) -> dict[ImageKey, BadInput]:
    """Return the errors that need no decoding: invalid file sizes and conflicting duplicates."""
    filesystem = directory.filesystem
    errors: dict[ImageKey, BadInput] = {}
    for modality_name, files_by_frame in directory.images.items():
        for frame, file in files_by_frame.items():
            if size_error := find_size_error(filesystem, file):
                errors[modality_name, frame] = size_error
    for modality_name, frame, duplicate in directory.duplicate_images:
        original = directory.images[modality_name][frame]
        try:
            if duplicate.size != original.size or read_file(filesystem, duplicate) != read_file(filesystem, original):
                errors[modality_name, frame] = BadInput(
                    f"{filesystem.format_path(original.path)} and {duplicate.path} are two different files "
                    f"for the {modality_name} of frame {frame}.",
                    "Remove one.",
                )
        except BadInput as error:
            errors[modality_name, frame] = error
    return errors


def _compute_fingerprint(
    directory: RawDirectory, invalid_images: Iterable[ImageKey], lens: Fisheye, poses: RawPoses | None
) -> str:
    """Return a digest that changes when the video's files change, but not when they are moved.

    The digest is stored, so a change to the hashed bytes or their order rebuilds every video.
    """
    digest = hashlib.sha256(msgspec.json.encode([list(invalid_images), lens]))
    for modality_name, files_by_frame in directory.images.items():
        for frame, file in files_by_frame.items():
            digest.update(f"{modality_name} {frame} {file.size} {file.content_version}\n".encode())
    if poses:
        digest.update(b"%d" % poses.trajectory.first_frame + poses.trajectory.values.tobytes())
    return digest.hexdigest()
