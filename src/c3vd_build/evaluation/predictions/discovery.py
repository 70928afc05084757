"""Assignment of a prediction directory's files to videos and tasks. Every unused file is reported."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from c3vd_build.catalog.modalities import DEPTH
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.errors import BadInput, NotFoundError, format_option
from c3vd_build.evaluation.ground_truth import GroundTruth, GroundTruthVideo
from c3vd_build.evaluation.predictions.array_io import ARRAY_SUFFIXES, SavedArray, get_source_path, list_saved_arrays
from c3vd_build.evaluation.predictions.depth_io import DepthLocation, read_depths
from c3vd_build.evaluation.predictions.file_sets import FileSet, locate_depth_frames, locate_renders
from c3vd_build.evaluation.predictions.image_io import IMAGE_SUFFIXES, read_depth_image
from c3vd_build.evaluation.predictions.layouts import Layout
from c3vd_build.evaluation.predictions.numbering import suggest_held_out_for_numbers
from c3vd_build.evaluation.predictions.prediction_files import PredictionFiles, TrajectoryFile
from c3vd_build.evaluation.predictions.video_files import (
    GROUND_TRUTH_PATTERN,
    TEXT_SUFFIXES,
    VideoFiles,
    has_ground_truth_name,
)
from c3vd_build.evaluation.protocol import Protocol
from c3vd_build.utils.file_status import is_directory
from c3vd_build.utils.text import format_count, format_list

_logger = logging.getLogger(__name__)

_TOP_LEVEL_SUFFIXES = (*TEXT_SUFFIXES, *ARRAY_SUFFIXES, ".ply")  # of a file named <sequence>.*
_POSE_KEY_PATTERN = re.compile("pose|traj|extrinsic|cam2world|world2cam|c2w|w2c", re.IGNORECASE)


def find_predictions(directory: Path, truth: GroundTruth, protocol: Protocol, pattern: str | None) -> PredictionFiles:
    """Find the predictions for the videos of `truth`. `pattern` is a glob for the per-frame files under <sequence>/."""
    if not is_directory(directory):
        raise NotFoundError(
            f"{directory} is not a directory.",
            "The predictions directory must contain <sequence>/ with a depth file for each frame.",
        )
    return _PredictionFinder(directory, truth, protocol, pattern).find_predictions()


class _PredictionFinder:
    """The predictions found so far, and the files that the notes and warnings name."""

    def __init__(self, directory: Path, truth: GroundTruth, protocol: Protocol, pattern: str | None) -> None:
        self._directory = directory
        self._truth = truth
        self._protocol = protocol
        self._pattern = pattern
        self._entries, self._unused_paths = _group_entries(directory, truth)
        self._predictions = PredictionFiles()
        self._has_pattern_match = False
        self._names_with_files: set[str] = set()
        self._unused_pose_arrays: list[SavedArray] = []
        self._ground_truth_paths: list[Path] = []
        self._unscored_surface_paths: list[Path] = []

    def find_predictions(self) -> PredictionFiles:
        scenes: dict[str, GroundTruthVideo] = {}
        for name, video in self._truth.videos.items():
            video_scenes = video.split_into_scenes()
            has_scene_entries = any(self._entries.get(scene_name) for scene_name in video_scenes.keys() - {name})
            scenes |= video_scenes if has_scene_entries else {name: video}
        for name, scene in scenes.items():
            self._add_scene(name, scene)
        self._skip_unexported_videos()
        self._check_completeness({name: scene for name, scene in scenes.items() if scene.name in self._truth.videos})
        if self._pattern and not self._has_pattern_match:
            raise BadInput(
                f"{format_option('pattern', self._pattern)} matches no "
                f"{'depth or color' if self._truth.held_out else 'depth'} file in {self._directory}.",
                "The pattern applies to the files under <sequence>/.",
            )
        self._add_warnings()
        self._add_notes()
        return self._predictions

    def _add_scene(self, name: str, scene: GroundTruthVideo) -> None:
        """Add the files named `name`, which are for a whole video or for one of its scenes."""
        predictions = self._predictions
        files = VideoFiles(self._entries[name], self._pattern, has_held_out=bool(scene.held_out))
        self._has_pattern_match |= files.has_pattern_match
        if files.paths:
            self._names_with_files.add(scene.name)
        if files.layout:
            predictions.layouts[scene.name] = files.layout
        if files.layout and scene.held_out_frames and not files.has_nested_predictions:
            raise NotFoundError(
                f"{self._directory / name} has no output of {files.layout.system} for held-out frames.",
                files.layout.missing_hint,
            )

        depth_locations = {}
        if scene.depth_frames and files.depth_sets:
            depth_locations = locate_depth_frames(files.depth_sets, scene, files.layout)
            depth_locations = self._add_crop(depth_locations, scene, files.layout)
            predictions.depth.setdefault(scene.name, {}).update(depth_locations)
            predictions.depth_units_mm.add(_get_depth_unit_mm(files))
            self._mark_used(files, files.depth_sets)
            _logger.debug("%s: found depth for %d frames", name, len(depth_locations))
        if scene.held_out_frames and files.color_sets:
            render_paths = locate_renders(files.color_sets, scene, files.layout)
            predictions.renders.setdefault(scene.name, {}).update(render_paths)
            self._mark_used(files, files.color_sets)
            _logger.debug("%s: found renders of %d frames", name, len(render_paths))

        if scene.posed_frames and (source := files.select_trajectory(scene)):
            layout = files.get_trajectory_layout(get_source_path(source))
            predictions.trajectories.setdefault(scene.name, []).append(TrajectoryFile(source, scene, layout))
            # A pose count fits several values of START, so without images nothing else can reveal a wrong one.
            if layout and layout.held_out != scene.held_out and not (files.depth_sets or files.color_sets):
                raise BadInput(
                    f"{layout.system} holds out {layout.held_out}, so {source} does not fit {scene.held_out}.",
                    f"{layout.format_held_out_hint()} If a fork held out other frames, save the file as "
                    f"<sequence>.txt, and pass {format_option('poses')} and {format_option('pose_unit')}.",
                )
            _logger.debug("%s: found the trajectory %s", name, source)
            if has_ground_truth_name(source):
                self._ground_truth_paths.append(get_source_path(source))
        elif depth_locations and (array := _find_pose_array_in_archive(depth_locations[scene.depth_frames[0]])):
            self._unused_pose_arrays.append(array)

        if name == scene.name:
            self._add_surface(files, self._truth.videos[name])
        self._unused_paths += [path for path in files.paths if path not in files.used_paths]

    def _add_crop(
        self, locations: dict[int, DepthLocation], scene: GroundTruthVideo, layout: Layout | None
    ) -> dict[int, DepthLocation]:
        """Crop rendered depth that shows the whole view, as the rendered color is."""
        view, coverage = scene.stored.camera, self._protocol.declared_coverage
        crop = self._protocol.crop_camera(view)
        if not scene.held_out or crop.is_uncropped or coverage == "raw" or (coverage and not layout):
            return locations
        if layout:
            prediction = next(read_depths(locations.values()))
            if prediction.size not in ((view.width, view.height), (crop.width, crop.height)):
                raise BadInput(
                    "{} is {} x {} px, but the protocol's crop needs the view's {} x {} px.".format(
                        prediction.location, *prediction.size, view.width, view.height
                    ),
                    layout.size_hint,
                )
        return {frame: location._replace(crop=crop) for frame, location in locations.items()}

    def _skip_unexported_videos(self) -> None:
        """With `held_out`, drop the videos without files for which `export` writes no scene."""
        truth, predictions = self._truth, self._predictions
        if not (truth.held_out and self._names_with_files):
            return
        requires_depth = any(layout.requires_depth for layout in predictions.layouts.values())
        for name, video in truth.videos.items():
            stored, frames = video.stored, video.scene_frames
            has_depth = any(stored.has_image(DEPTH, frame) for frame in frames)
            is_exported = any(map(stored.has_pose, frames)) and (has_depth or not requires_depth)
            if not (is_exported or name in self._names_with_files):
                predictions.skipped_names.append(name)
        if skipped_names := predictions.skipped_names:
            self._truth = truth.select_videos(name for name in truth.videos if name not in skipped_names)
            labels = "poses or depth" if requires_depth else "poses"
            predictions.notes.append(
                f"Not scored (no predictions, since `export` skips videos without {labels}): "
                f"{format_list(skipped_names)}."
            )

    def _mark_used(self, files: VideoFiles, file_sets: Sequence[FileSet]) -> None:
        for file_set in file_sets:
            files.used_paths.update(file_set.files.values())
            if GROUND_TRUTH_PATTERN.search(file_set.first_name):
                self._ground_truth_paths.append(file_set.first_path)

    def _add_surface(self, files: VideoFiles, video: GroundTruthVideo) -> None:
        has_mesh = video in self._truth.videos_with_mesh
        has_trajectory = video.name in self._predictions.trajectories
        if surface_path := files.select_surface(video, include_nested=has_mesh and has_trajectory):
            if not has_trajectory:
                raise _create_unaligned_surface_error(surface_path, video)
            self._predictions.surfaces[video.name] = surface_path
            _logger.debug("%s: found the surface %s", video.name, surface_path)
        elif has_mesh:
            self._unscored_surface_paths += files.list_nested_surfaces(video)

    def _check_completeness(self, scenes: dict[str, GroundTruthVideo]) -> None:
        """Raise an error if there are no predictions, or if a task has them for only some of its videos or scenes."""
        directory, truth, predictions = self._directory, self._truth, self._predictions
        unused_text = ""
        if self._unused_paths:
            unused_text = f" These files were not read: {self._format_paths(self._unused_paths)}."
        if not (predictions.depth or predictions.renders or predictions.trajectories):
            example = directory / next(iter(truth.videos))
            content = "16-bit or float depth for each frame"
            if truth.held_out:
                content = "color, or of 16-bit or float depth, for each held-out frame"
            raise NotFoundError(
                f"{directory} contains no predictions for {format_list(truth.videos, 5)}.",
                self._suggest_held_out()
                or f"Expected {example}/ with a numbered file of {content}, or {example}.txt. Check "
                f"{format_option('split')}, {format_option('include')} and {format_option('pattern')}.{unused_text}",
            )

        missing_paths = []
        for name, scene in scenes.items():
            lacks_depth = _has_missing_frames(predictions.depth, scene.name, scene.depth_frames)
            if lacks_depth or _has_missing_frames(predictions.renders, scene.name, scene.held_out_frames):
                missing_paths.append(f"{directory / name}/")
        tasks: list[tuple[Collection[str], list[GroundTruthVideo], str]] = [
            (predictions.trajectories, truth.videos_with_poses, ".txt"),
            (predictions.surfaces, truth.videos_with_mesh, ".ply"),
        ]
        for names, videos, suffix in tasks:
            if names:
                missing_paths += [f"{directory / video.name}{suffix}" for video in videos if video.name not in names]
        if missing_paths:
            raise BadInput(
                f"Predictions are missing: {format_list(missing_paths, 5)}.",
                f"Add them, or score fewer videos with {format_option('include')}.{unused_text}",
            )

    def _suggest_held_out(self) -> str:
        """Return a hint if `held_out` was omitted, and color files are numbered like held-out frames."""
        if self._truth.held_out:
            return ""
        for name, video in self._truth.videos.items():
            with suppress(BadInput):  # a corrupt color file is no error without the option
                files = VideoFiles(self._entries[name], None, has_held_out=True)
                if files.layout:
                    return files.layout.format_held_out_hint()
                if files.color_sets and (hint := suggest_held_out_for_numbers(files.color_sets[0].numbers, video)):
                    return f"Color files are scored only with {format_option('held_out')}. {hint}"
        return ""

    def _add_warnings(self) -> None:
        warnings = self._predictions.warnings
        if self._ground_truth_paths:
            names = self._format_paths(self._ground_truth_paths)
            warnings.append(f"Scored as predictions, although their names suggest ground truth: {names}.")
        if self._unscored_surface_paths:
            warnings.append(
                f"No surface was scored from {self._format_paths(self._unscored_surface_paths)}. "
                "To score one, save it as <sequence>.ply, and its trajectory as <sequence>.txt."
            )

    def _add_notes(self) -> None:
        predictions, videos = self._predictions, self._truth.videos
        notes = predictions.notes
        if render_directories := {path.parent for paths in predictions.renders.values() for path in paths.values()}:
            notes.append(f"Scored as renders: the color files in {self._format_paths(sorted(render_directories))}.")
        if nested_surface_paths := [path for path in predictions.surfaces.values() if path.parent != self._directory]:
            notes.append(f"Scored as surfaces: {self._format_paths(nested_surface_paths)}.")
        unscored_counts = {
            "depth prediction": sum(
                len(locations) - len(videos[name].depth_frames) for name, locations in predictions.depth.items()
            ),
            "render": sum(
                len(paths) - len(videos[name].held_out_frames) for name, paths in predictions.renders.items()
            ),
        }
        for noun, count in unscored_counts.items():
            if count:
                notes.append(f"Not scored, since they are for other frames: {format_count(count, noun)}.")
        if self._unused_paths:
            notes.append(
                f"Not read, since no scored video or task needs them: {self._format_paths(self._unused_paths)}."
            )
        if self._unused_pose_arrays:
            notes.append(
                f"Not read: {format_list(self._unused_pose_arrays, 3)}. "
                "To score poses, save each video's poses as one N x 4 x 4 array, or as <sequence>.txt."
            )

    def _format_paths(self, paths: Iterable[Path]) -> str:
        return format_list((path.relative_to(self._directory) for path in paths), 3)


def _get_depth_unit_mm(files: VideoFiles) -> float | None:
    """Return the unit of the layout's 16-bit depth. A fork that saves floats has an unknown unit."""
    if not (files.layout and files.layout.depth_unit_mm):
        return None
    path = files.depth_sets[0].first_path
    is_16_bit = path.suffix.lower() in IMAGE_SUFFIXES and read_depth_image(path).dtype == "uint16"
    return files.layout.depth_unit_mm if is_16_bit else None


def _has_missing_frames(files_by_video: Mapping[str, Collection[int]], name: str, frames: Sequence[int]) -> bool:
    """Return whether a task has predictions, but not for all `frames` of the video `name`."""
    return bool(files_by_video) and any(frame not in files_by_video.get(name, ()) for frame in frames)


def _group_entries(directory: Path, truth: GroundTruth) -> tuple[dict[str, list[Path]], list[Path]]:
    """Return the top-level entries by the name of their video or scene, and the entries that belong to none."""
    names = [name for video in truth.videos.values() for name in video.split_into_scenes()]
    entries: dict[str, dict[str, Path]] = {name: {} for name in names}  # then by suffix
    unused_paths = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        suffix = "/" if is_directory(path) else path.suffix.lower()
        name = parse_video_name(path.name if suffix == "/" else path.stem).name
        if name not in entries or suffix not in ("/", *_TOP_LEVEL_SUFFIXES):
            unused_paths.append(path)
        elif suffix in entries[name]:
            raise BadInput(f"{entries[name][suffix]} and {path} are both predictions for {name}.", "Remove one.")
        else:
            entries[name][suffix] = path
    return {name: list(paths.values()) for name, paths in entries.items()}, unused_paths


def _find_pose_array_in_archive(depth: DepthLocation) -> SavedArray | None:
    """Find a pose-like key in the .npz file of `depth`. That file counts as used, so no other note would report it."""
    path = get_source_path(depth.source)
    arrays = list_saved_arrays(path) if path.suffix.lower() == ".npz" else []
    return next((array for array in arrays if _POSE_KEY_PATTERN.search(array.key or "")), None)


def _create_unaligned_surface_error(path: Path, video: GroundTruthVideo) -> BadInput:
    if not video.posed_frames:
        return BadInput(
            f"{path} cannot be aligned, since the dataset has no poses for {video.name}.", "Move the file away."
        )
    return BadInput(
        f"{path} cannot be aligned without the poses that it was reconstructed from.",
        f"Save them as {path.with_suffix('.txt')}, in the same unit and world frame.",
    )
