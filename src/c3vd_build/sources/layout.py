"""Classification of raw file paths in the v1 and v2 layouts, and in common rearrangements of them."""

import re
from enum import Enum, auto
from functools import lru_cache
from posixpath import basename
from typing import NamedTuple

from c3vd_build.catalog.modalities import COLOR, MODALITIES
from c3vd_build.catalog.releases import REAL_RELEASES
from c3vd_build.catalog.videos import parse_video_name

_MODALITY_BY_DIRECTORY = {name: modality.name for modality in MODALITIES.values() for name in modality.directory_names}
_MODALITY_BY_ALIAS_DIRECTORY = {
    name: modality.name for modality in MODALITIES.values() for name in modality.alias_directory_names
}
_MODALITY_BY_SUFFIX = {modality.suffix: modality.name for modality in MODALITIES.values()}
_CALIBRATION_FILE_NAMES = {release.calibration_file for release in REAL_RELEASES}
_IGNORED_DIRECTORIES = {"normals", "optical_flow", "diffuse", "__macosx", "lost+found", "$recycle.bin"}
_IGNORED_DIRECTORIES -= set(_MODALITY_BY_DIRECTORY)

_IMAGE_PATTERN = re.compile(rf"(?P<frame>[0-9]{{1,9}})(?:_(?P<suffix>{'|'.join(_MODALITY_BY_SUFFIX)}))?\.(?:png|tiff?)")
_POSE_PATTERN = re.compile(r"pose(_.+)?\.txt")
_POSE_CANDIDATE_PATTERN = re.compile(r"(.*[^a-z])?(pose|traj|ground_?truth).*\.(txt|csv|npy)")
# Firefox, Chrome, aria2 and `download` keep such a file next to a zip, or instead of it, until it is complete.
_PARTIAL_DOWNLOAD_PATTERN = re.compile(r"[^.].*\.zip\.(part|crdownload|aria2)")
_FIRST_SHARD_PATTERN = re.compile(r"(?:(?P<root>.*)/)?data/\w+/\w+/shard-00000\.parquet")
_NON_VIDEO_PATTERN = re.compile(r"(^|_)(calibration|checkerboards?|models?|molds?)(_|$)")


class FileRole(Enum):
    """The purpose of a raw file."""

    IMAGE = auto()
    NUMBERED_IMAGE = auto()  # a PNG such as seq1/0.png, whose path does not identify a modality
    POSE = auto()
    POSE_CANDIDATE = auto()  # its name suggests poses; it is reported but never read
    CALIBRATION = auto()
    MESH = auto()
    ZIP = auto()
    PARTIAL_DOWNLOAD = auto()
    BUNDLE_MANIFEST = auto()  # the MANIFEST.TXT of a Dataverse multi-file download
    DATASET_SHARD = auto()  # the first shard of a video in a built dataset


class PathInfo(NamedTuple):
    """The classification of one path. The last three fields apply only to images."""

    video_directory: str  # the directory of the video that the file would belong to
    role: FileRole
    modality_name: str = ""
    frame: int = 0
    alias_directory: str = ""  # the name of the image's directory, such as "images", if no release uses that name


class _DirectoryInfo(NamedTuple):
    video_directory: str
    modality_name: str | None  # the modality of an image in this directory whose name has no suffix
    alias_directory: str = ""


def classify_path(path: str) -> PathInfo | None:
    """Classify a relative path with forward slashes. Return None for a file that a build does not use."""
    directory, _, file_name = path.rpartition("/")
    directory_info = _classify_directory(directory)
    if directory_info is None or file_name.startswith("."):
        return None
    video_directory, default_modality_name, alias_directory = directory_info
    file_name = file_name.lower()

    if match := _IMAGE_PATTERN.fullmatch(file_name):
        frame = int(match["frame"])
        if modality_name := _MODALITY_BY_SUFFIX.get(match["suffix"], default_modality_name):
            return PathInfo(video_directory, FileRole.IMAGE, modality_name, frame, alias_directory)
        return PathInfo(directory, FileRole.NUMBERED_IMAGE, frame=frame) if file_name.endswith(".png") else None

    metadata_directory = video_directory if alias_directory else directory
    if _POSE_PATTERN.fullmatch(file_name):
        return PathInfo(metadata_directory, FileRole.POSE)
    if _POSE_CANDIDATE_PATTERN.fullmatch(file_name):
        return PathInfo(video_directory, FileRole.POSE_CANDIDATE)
    if file_name in _CALIBRATION_FILE_NAMES:
        return PathInfo(metadata_directory, FileRole.CALIBRATION)
    if file_name == "coverage_mesh.obj":
        return PathInfo(video_directory, FileRole.MESH)
    if path.endswith("MANIFEST.TXT"):
        return PathInfo(directory, FileRole.BUNDLE_MANIFEST)
    if match := _FIRST_SHARD_PATTERN.fullmatch(path):
        return PathInfo(match["root"] or "", FileRole.DATASET_SHARD)
    if _PARTIAL_DOWNLOAD_PATTERN.fullmatch(file_name):
        return PathInfo(directory, FileRole.PARTIAL_DOWNLOAD)
    if file_name.endswith(".zip"):
        return PathInfo(directory, FileRole.ZIP)
    return None


def is_ignored_directory(directory_name: str) -> bool:
    """Return whether a directory with this name cannot contain files that a build uses."""
    is_hidden = directory_name.startswith(".") and directory_name not in (".", "..")
    is_safari_download = directory_name.lower().endswith(".download")
    return is_hidden or is_safari_download or directory_name.lower() in _IGNORED_DIRECTORIES


def is_non_video_path(path: str) -> bool:
    """Return whether a zip or an image directory is one of the archive's checkerboards or 3D models."""
    parts = [parse_video_name(part) for part in path.split("/")]
    if parts[-1].is_c3vd:
        return any(part.name in ("3d_models", "camera_calibration") for part in parts)
    return any(_NON_VIDEO_PATTERN.search(part.name) for part in parts)


def parse_pose_file_name(path: str) -> str | None:
    """Return the video name in `pose_<name>.txt`, or None for any other file name."""
    file_name = basename(path).lower()
    if file_name.startswith("pose_") and file_name.endswith(".txt"):
        return parse_video_name(file_name.removeprefix("pose_").removesuffix(".txt")).name
    return None


def has_v1_file_name(color_path: str) -> bool:
    """Return whether a color image is named as in v1 (30_color.png) rather than as in v2 (0030.png)."""
    return f"_{COLOR.suffix}." in basename(color_path).lower()


@lru_cache(maxsize=64)
def _classify_directory(directory: str) -> _DirectoryInfo | None:
    if any(is_ignored_directory(part) for part in directory.split("/")):
        return None
    parent, _, name = directory.rpartition("/")
    lowercase_name = name.lower()
    if lowercase_name in _MODALITY_BY_DIRECTORY:
        return _DirectoryInfo(parent, _MODALITY_BY_DIRECTORY[lowercase_name])
    if lowercase_name in _MODALITY_BY_ALIAS_DIRECTORY:
        return _DirectoryInfo(parent, _MODALITY_BY_ALIAS_DIRECTORY[lowercase_name], alias_directory=lowercase_name)
    has_color_images = not name or parse_video_name(name).is_c3vd
    return _DirectoryInfo(directory, COLOR.name if has_color_images else None)
