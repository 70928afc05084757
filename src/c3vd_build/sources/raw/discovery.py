"""Discovery of the videos in a raw source. A zip with a video's name is listed only when that video is opened."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from posixpath import basename, dirname

from c3vd_build.catalog.modalities import COLOR, MODALITIES
from c3vd_build.catalog.releases import V1, Release
from c3vd_build.catalog.videos import VideoCandidate, parse_video_name, strip_copy_number
from c3vd_build.errors import BadInput
from c3vd_build.sources.filesystems.base import File, FileSystem, RootFileSystem
from c3vd_build.sources.filesystems.zip import ZipFileSystem
from c3vd_build.sources.layout import FileRole, classify_path, has_v1_file_name, is_non_video_path

_BUNDLE_HINT = "It lists the files that were too large for a multi-file download: download the zips one at a time."
_DATASET_HINT = "To build from it, pass the directory that contains its manifest.json as the source."

_logger = logging.getLogger(__name__)


@dataclass
class RawDirectory:
    """The recognized files of one directory, including the images in its modality subdirectories."""

    filesystem: FileSystem
    path: str
    # By modality name and frame.
    images: dict[str, dict[int, File]] = field(default_factory=lambda: {name: {} for name in MODALITIES})
    # Additional files for a modality name and frame that `images` already has.
    duplicate_images: list[tuple[str, int, File]] = field(default_factory=list)
    files_by_role: dict[FileRole, list[File]] = field(default_factory=lambda: defaultdict(list))

    @property
    def location(self) -> str:
        return self.filesystem.format_path(self.path)

    @property
    def has_images(self) -> bool:
        return any(self.images.values())

    @property
    def file_count(self) -> int:
        """The number of images and pose files."""
        return sum(map(len, self.images.values())) + len(self.files_by_role[FileRole.POSE])

    def infer_release(self) -> Release | None:
        """Return V1 if a color image has a v1 file name, else None: v2's names are too generic to be evidence."""
        return V1 if any(has_v1_file_name(file.path) for file in self.images[COLOR.name].values()) else None

    def add_image(self, modality_name: str, frame: int, file: File) -> None:
        if frame in self.images[modality_name]:
            self.duplicate_images.append((modality_name, frame, file))
        else:
            self.images[modality_name][frame] = file


@dataclass(frozen=True)
class VideoCopy:
    """One copy of a video: a listed directory, a zip that is not listed yet, or an error."""

    name_on_disk: str
    directories: list[RawDirectory]  # innermost first; for an unlisted zip, those that enclose the zip
    unlisted_zip: ZipFileSystem | None = None
    error: BadInput | None = None

    def load_directories(self) -> list[RawDirectory]:
        """Return the video's directory, then its ancestors. Raise BadInput if this copy is unreadable."""
        if self.error:
            raise BadInput(self.error.message, self.error.hint)
        if self.unlisted_zip is None:
            return self.directories
        copies = _find_videos_in_zip(self.unlisted_zip, self.name_on_disk, self.directories)
        location = self.unlisted_zip.format_path()
        if not copies:
            raise BadInput(
                f"{location} contains no frames: expected rgb/0000.png, 0_color.png, or a directory of numbered PNGs.",
                "Download it again, or extract it and rename the directory of its color frames to rgb.",
            )
        if len(copies) > 1:
            raise BadInput(f"{location} is named as one video but contains {len(copies)}.", "Rename the zip.")
        return copies[0].directories


@dataclass
class DiscoveryResult:
    copies: dict[str, list[VideoCopy]] = field(default_factory=lambda: defaultdict(list))  # by video name
    scan_errors: list[str] = field(default_factory=list)  # one message for each skipped path that might have a video

    def add_copy(self, copy: VideoCopy) -> None:
        self.copies[parse_video_name(copy.name_on_disk).name].append(copy)

    def add_error(self, name_on_disk: str, error: BadInput) -> None:
        """Fail the video if `name_on_disk` is a release's video name. Any other path may be unrelated."""
        if parse_video_name(name_on_disk).release:
            self.add_copy(VideoCopy(name_on_disk, [], error=error))
        else:
            self.scan_errors.append(str(error))

    def list_candidates(self) -> list[VideoCandidate]:
        candidates = []
        for name, copies in sorted(self.copies.items()):
            video = parse_video_name(name)
            names_on_disk = []
            for copy in copies:
                names_on_disk += [copy.name_on_disk, copy.name_on_disk.removesuffix(".zip")]
            first_copy = copies[0]
            inferred_release = None
            if first_copy.directories and not first_copy.unlisted_zip and not video.release:
                inferred_release = first_copy.directories[0].infer_release()
            candidates.append(VideoCandidate(video, tuple(names_on_disk), inferred_release))
        return candidates


def find_videos(root: RootFileSystem) -> DiscoveryResult:
    """Find every copy of every video in `root`, in directories and in zips."""
    result = DiscoveryResult()
    listing = root.list_files()
    directories = _group_by_directory(root, root.name, listing.files)
    for path, error in listing.directory_errors.items():
        result.add_error(_get_name_on_disk(root.name, path), error)

    for path, directory in sorted(directories.items()):
        search_path = _get_directory_and_ancestors(directories, path)
        if directory.has_images and not is_non_video_path(path):
            # Some frames may be in a subdirectory that could not be listed.
            errors = (error for child, error in listing.directory_errors.items() if dirname(child) == path)
            result.add_copy(VideoCopy(_get_name_on_disk(root.name, path), search_path, error=next(errors, None)))

        downloading_stems = set()
        for file in directory.files_by_role[FileRole.PARTIAL_DOWNLOAD]:
            downloading_stems.add(_get_stem(file))
            result.scan_errors.append(f"{root.format_path(file.path)} is an unfinished download.")
        for file in directory.files_by_role[FileRole.ZIP]:
            if not is_non_video_path(file.path):
                archive = ZipFileSystem(root.get_blob(file))
                is_downloading = _get_stem(file) in downloading_stems
                _add_zip(result, archive, basename(file.path), search_path, is_downloading)
        if not result.copies:
            for file in directory.files_by_role[FileRole.BUNDLE_MANIFEST]:
                result.scan_errors.append(
                    f"{root.format_path(file.path)} was downloaded without its zips. {_BUNDLE_HINT}"
                )

    if not result.copies:  # a dataset next to raw videos was probably built from them, and needs no message
        for directory in directories.values():
            if directory.files_by_role[FileRole.DATASET_SHARD]:
                result.scan_errors.append(f"{directory.location} is a built dataset. {_DATASET_HINT}")
    _merge_numbered_copies(result)
    _logger.debug("Found %d videos in %d files of %s", len(result.copies), len(listing.files), root.format_path())
    return result


class _NestedZipError(BadInput):
    def __init__(self, location: str, inner_zip_name: str) -> None:
        super().__init__(
            f"{location} contains other zips, such as {inner_zip_name}.", "Extract it and build from those."
        )
        self.inner_zip_name = inner_zip_name


def _add_zip(
    result: DiscoveryResult, archive: ZipFileSystem, zip_name: str, ancestors: list[RawDirectory], is_downloading: bool
) -> None:
    if parse_video_name(zip_name).is_c3vd and not is_downloading:
        result.add_copy(VideoCopy(zip_name, ancestors, unlisted_zip=archive))
        return
    try:
        for copy in _find_videos_in_zip(archive, zip_name, ancestors):
            result.add_copy(copy)
    except _NestedZipError as error:
        result.add_copy(VideoCopy(error.inner_zip_name, [], error=error))
    except BadInput as error:
        if not is_downloading:
            result.add_error(zip_name, error)


def _find_videos_in_zip(archive: ZipFileSystem, zip_name: str, ancestors: list[RawDirectory]) -> list[VideoCopy]:
    directories = _group_by_directory(archive, zip_name, archive.list_members())
    image_directories = [directory for directory in directories.values() if directory.has_images]
    if not image_directories:
        _check_zip_without_images(archive, list(directories.values()))

    # The zip's name takes precedence over the name of a directory that wraps its only video.
    is_named_by_zip = len(image_directories) == 1 and parse_video_name(zip_name).is_c3vd
    copies_by_name = {}
    # Of two directories with one video name, the one with more files is assigned last, and is kept.
    for directory in sorted(image_directories, key=lambda directory: directory.file_count):
        name_on_disk = zip_name if is_named_by_zip else _get_name_on_disk(zip_name, directory.path)
        search_path = _get_directory_and_ancestors(directories, directory.path) + ancestors
        copies_by_name[parse_video_name(name_on_disk).name] = VideoCopy(name_on_disk, search_path)
    return list(copies_by_name.values())


def _check_zip_without_images(archive: ZipFileSystem, directories: list[RawDirectory]) -> None:
    """Raise BadInput if the zip contains video zips, a Dataverse bundle manifest or a built dataset."""
    location = archive.format_path()
    for directory in directories:
        for file in directory.files_by_role[FileRole.ZIP]:
            if parse_video_name(basename(file.path)).is_c3vd:
                raise _NestedZipError(location, basename(file.path))
    if any(directory.files_by_role[FileRole.BUNDLE_MANIFEST] for directory in directories):
        raise BadInput(f"{location} contains no video, only the archive's MANIFEST.TXT.", _BUNDLE_HINT)
    if any(directory.files_by_role[FileRole.DATASET_SHARD] for directory in directories):
        raise BadInput(f"{location} contains a built dataset.", f"Extract it. {_DATASET_HINT}")


def _group_by_directory(filesystem: FileSystem, root_name: str, files: Iterable[File]) -> dict[str, RawDirectory]:
    classified_files = [(info, file) for file in files if (info := classify_path(file.path))]
    # A release's directory names sort first. An alias such as images/ is used only for a modality that they lack.
    classified_files.sort(key=lambda pair: (pair[0].alias_directory, pair[1].path))
    directories: dict[str, RawDirectory] = {}
    selected_aliases: dict[tuple[str, str], str] = {}
    for info, file in classified_files:
        path = info.video_directory
        if path not in directories:
            directories[path] = RawDirectory(filesystem, path)
        if info.role is not FileRole.IMAGE:
            directories[path].files_by_role[info.role].append(file)
        elif selected_aliases.setdefault((path, info.modality_name), info.alias_directory) == info.alias_directory:
            directories[path].add_image(info.modality_name, info.frame, file)
    _assign_numbered_images(directories, root_name)
    return directories


def _assign_numbered_images(directories: dict[str, RawDirectory], root_name: str) -> None:
    """Use images such as seq1/0.png as the color frames of the enclosing video, if it has no other images."""
    directories_by_video = defaultdict(list)
    for directory in directories.values():
        video = parse_video_name(_get_name_on_disk(root_name, directory.path))
        if video.is_c3vd:
            directories_by_video[video.name].append(directory)

    for video_directories in directories_by_video.values():
        image_directories = [
            directory
            for directory in video_directories
            if directory.has_images or directory.files_by_role[FileRole.NUMBERED_IMAGE]
        ]
        if len(image_directories) != 1 or image_directories[0].has_images:
            continue
        (image_directory,) = image_directories
        for file in image_directory.files_by_role.pop(FileRole.NUMBERED_IMAGE):
            image_directory.add_image(COLOR.name, int(_get_stem(file)), file)
        # The pose file may be in the parent directory, as pose.txt is for rgb/.
        for directory in video_directories:
            if directory is not image_directory and directory.path == dirname(image_directory.path):
                image_directory.files_by_role[FileRole.POSE] += directory.files_by_role.pop(FileRole.POSE, [])


def _merge_numbered_copies(result: DiscoveryResult) -> None:
    """Treat `name 2` as a copy of `name`, for any name, if their color files have the same sizes."""
    for name, copies in list(result.copies.items()):
        original_name = parse_video_name(strip_copy_number(copies[0].name_on_disk)).name
        if original_name == name or original_name not in result.copies:
            continue
        if _get_color_file_sizes(copies[0]) == _get_color_file_sizes(result.copies[original_name][0]):
            result.copies[original_name] += result.copies.pop(name)


def _get_color_file_sizes(copy: VideoCopy) -> dict[int, int]:
    color_files = copy.directories[0].images[COLOR.name] if copy.directories else {}
    return {frame: file.size for frame, file in color_files.items()}


def _get_directory_and_ancestors(directories: dict[str, RawDirectory], path: str) -> list[RawDirectory]:
    paths = [path]
    while dirname(paths[-1]) != paths[-1]:
        paths.append(dirname(paths[-1]))
    return [directories[path] for path in paths if path in directories]


def _get_name_on_disk(root_name: str, path: str) -> str:
    """Return the innermost C3VD video name in `root_name`/`path`, else the innermost name."""
    names = [name for name in reversed([root_name, *path.split("/")]) if name] or ["video"]
    return next((name for name in names if parse_video_name(name).is_c3vd), names[0])


def _get_stem(file: File) -> str:
    return basename(file.path).partition(".")[0]
