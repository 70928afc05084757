"""Classification of one video's prediction files, by name and by header."""

import glob
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath

import numpy as np

from c3vd_build.errors import BadInput
from c3vd_build.evaluation.ground_truth import GroundTruthVideo
from c3vd_build.evaluation.predictions.array_io import ARRAY_SUFFIXES, SavedArray, get_source_path, list_saved_arrays
from c3vd_build.evaluation.predictions.colmap_io import find_colmap_models
from c3vd_build.evaluation.predictions.depth_io import is_non_depth_file, select_depth_array
from c3vd_build.evaluation.predictions.file_sets import FileSet, filter_file_sets
from c3vd_build.evaluation.predictions.image_io import COLOR_SUFFIXES, IMAGE_SUFFIXES, has_color_channels
from c3vd_build.evaluation.predictions.layouts import Layout, detect_layout, match_file_names
from c3vd_build.evaluation.predictions.limits import MAX_POSE_COUNT, check_size
from c3vd_build.evaluation.predictions.numbering import LAST_NUMBER_PATTERN, parse_frame_index
from c3vd_build.evaluation.predictions.trajectory_io import read_predicted_trajectory
from c3vd_build.utils.file_status import is_directory, is_file
from c3vd_build.utils.text import format_list
from c3vd_build.utils.types import Array

TEXT_SUFFIXES = (".txt", ".tum", ".csv")
GROUND_TRUTH_PATTERN = re.compile("ground.?truth|(?<![a-z])gt(?![a-z])", re.IGNORECASE)

_MATRIX_SHAPES = ((4, 4), (3, 4))
_POSE_SHAPES = (*_MATRIX_SHAPES, (16,), (12,))
_NON_POSE_KEY_PATTERN = re.compile("intrinsic|^K|gt")
_TRAJECTORY_STEM_PATTERN = re.compile("pose|traj|groundtruth", re.IGNORECASE)
_RENDER_PATTERN = re.compile("render|colou?r|rgb", re.IGNORECASE)
# Color files with these words in their paths are inputs or visualizations.
_NON_RENDER_PATTERN = re.compile(
    "depth|(?<![a-z])(plot|vi[sz]|visuali[sz]ation|disp|disparity|mask|normal|error|diff|input)s?(?![a-z])",
    re.IGNORECASE,
)
_EXPORT_RECORD_NAME = ".c3vd-export.json"
_EQUAL_POSE_TOLERANCE = 1e-5  # relative; a text model may have only 6 digits


class VideoFiles:
    """The files `<sequence>.*` and `<sequence>/**` of one video.

    Only if `has_held_out` is true are color files and known layouts recognized, and ground-truth files excluded.
    """

    def __init__(self, entries: Sequence[Path], pattern: str | None, *, has_held_out: bool) -> None:
        self._top_level_paths = [path for path in entries if not is_directory(path)]
        nested_paths = {
            PurePath(name).as_posix(): directory / name
            for directory in filter(is_directory, entries)
            for name in sorted(glob.glob("**/*.*", root_dir=directory, recursive=True))
        }
        self.paths = [*self._top_level_paths, *nested_paths.values()]
        record_paths = [path / _EXPORT_RECORD_NAME for path in entries if path not in self._top_level_paths]
        exported_names = [name for path in record_paths if is_file(path) for name in _list_exported_files(path)]
        self._is_exported_scene = any(map(is_file, record_paths))
        self.layout = detect_layout(nested_paths) if has_held_out else None
        if self.layout:
            nested_paths = {name: nested_paths[name] for name in self.layout.select_predictions(nested_paths, pattern)}
        if has_held_out:
            truth_names = {*exported_names, *filter(GROUND_TRUTH_PATTERN.search, nested_paths)}
            nested_paths = {name: path for name, path in nested_paths.items() if name not in truth_names}
        self._nested_paths = nested_paths
        self.has_nested_predictions = bool(nested_paths)
        self.used_paths: set[Path] = set()
        self._depth_sets: list[FileSet] = []
        self._color_sets: list[FileSet] = []
        self._pose_arrays: list[SavedArray] = []

        for path in self._top_level_paths:
            if path.suffix.lower() in ARRAY_SUFFIXES:
                self._add_video_arrays(path.name, path)

        suffixes = (*ARRAY_SUFFIXES, *IMAGE_SUFFIXES, *(COLOR_SUFFIXES if has_held_out else ()))
        files_by_template: dict[tuple[Path, str, str], dict[str, Path]] = defaultdict(dict)
        for name, path in nested_paths.items():
            if path.suffix.lower() in suffixes:
                stem_template = LAST_NUMBER_PATTERN.sub("*", path.stem)
                files_by_template[path.parent, stem_template, path.suffix][name] = path
        for files in files_by_template.values():
            self._add_file_set(FileSet(files), has_held_out=has_held_out)

        matching_depth_sets = filter_file_sets(self._depth_sets, pattern)
        matching_color_sets = filter_file_sets(self._color_sets, pattern) if pattern else []
        self.has_pattern_match = bool(matching_depth_sets or matching_color_sets)
        self._matching_paths = [nested_paths[name] for name in sorted(match_file_names(pattern or "", nested_paths))]
        self.depth_sets = matching_depth_sets or (
            self._select_same_run(self._depth_sets) if matching_color_sets else []
        )
        self.color_sets = _select_renders(matching_color_sets)
        if not self.color_sets:  # only a pattern that matches no depth can select files with other names
            is_explicit = matching_color_sets and not matching_depth_sets
            other_sets = self._select_same_run(_select_renders(self._color_sets))
            self.color_sets = matching_color_sets if is_explicit else other_sets

    def select_trajectory(self, video: GroundTruthVideo) -> Path | SavedArray | None:
        """Return the trajectory's source, and mark it as used."""
        paths = [*self._top_level_paths, *self._nested_paths.values()]
        text_paths = [path for path in paths if path.suffix.lower() in TEXT_SUFFIXES]
        # <sequence>.txt was saved for this evaluation, so it takes precedence over a method's native output.
        sources: list[Path | SavedArray] = [path for path in text_paths if path in self._top_level_paths]
        if not sources:
            sources += [
                path
                for path in text_paths
                if _TRAJECTORY_STEM_PATTERN.search(path.stem) or self.get_trajectory_layout(path)
            ]
            models = find_colmap_models(paths)
            sources += [*self._pose_arrays, *_remove_duplicate_models(models, video)]
            self.used_paths.update(models)
        sources = [source for source in sources if not has_ground_truth_name(source)] or sources
        sources = self._select_nearest(sources, get_source_path)
        if len(sources) > 1:
            raise BadInput(
                f"Found {len(sources)} trajectories for one video, expected one: {format_list(sources, 5)}.",
                "Keep the one to score, with all of its poses in one file.",
            )
        if sources and isinstance(sources[0], SavedArray):
            hint = "Save one pose for each frame."
            check_size(sources[0], sources[0].squeezed_shape[:1], MAX_POSE_COUNT, "poses", hint)
        self.used_paths.update(map(get_source_path, sources))
        return sources[0] if sources else None

    def select_surface(self, video: GroundTruthVideo, include_nested: bool) -> Path | None:
        """Return `<sequence>.ply`, or else the only surface under `<sequence>/`, and mark it as used."""
        ply_paths = [path for path in self._top_level_paths if path.suffix.lower() == ".ply"]
        # An exported scene contains PLY files of the ground truth, which methods copy under other names.
        if not ply_paths and include_nested and not self._is_exported_scene:
            ply_paths = self.list_nested_surfaces(video)
        if len(ply_paths) > 1:
            raise BadInput(
                f"Found {len(ply_paths)} surfaces for one video, expected one: {format_list(ply_paths, 5)}.",
                f"Copy or link the final reconstruction to {video.name}.ply in the predictions directory. "
                "To score no surface, move these files away.",
            )
        self.used_paths.update(ply_paths)
        return ply_paths[0] if ply_paths else None

    def list_nested_surfaces(self, video: GroundTruthVideo) -> list[Path]:
        """Return the PLY files under `<sequence>/`, except for ground truth and for series of one file per frame."""
        templates = {
            path: (path.parent, LAST_NUMBER_PATTERN.sub("*", path.stem))
            for name, path in self._nested_paths.items()
            if path.suffix.lower() == ".ply" and not GROUND_TRUTH_PATTERN.search(name)
        }
        file_counts = Counter(templates.values())
        min_series_length = max(len(video.frames), 2)
        return [path for path, template in templates.items() if file_counts[template] < min_series_length]

    def get_trajectory_layout(self, path: Path) -> Layout | None:
        """Return the layout if `path` is its trajectory file."""
        return self.layout if self.layout and path.name == self.layout.trajectory_name else None

    def _select_same_run(self, file_sets: list[FileSet]) -> list[FileSet]:
        """Select among the sets of a task that the pattern does not match. If it favors none of several, drop all."""
        nearest_sets = self._select_nearest(file_sets, lambda file_set: file_set.first_path)
        return [] if self._matching_paths and len(nearest_sets) > 1 else nearest_sets

    def _select_nearest[T](self, items: list[T], get_path: Callable[[T], Path]) -> list[T]:
        """Keep the items that are nearest to the pattern's files in the directory tree, and so are of the same run."""
        if not self._matching_paths:
            return items

        def get_distance(item: T) -> tuple[int, int]:
            parts = Path(os.path.relpath(get_path(item), self._matching_paths[0])).parts
            return parts.count(os.pardir), len(parts)

        min_distance = min(map(get_distance, items), default=None)
        return [item for item in items if get_distance(item) == min_distance]

    def _add_file_set(self, file_set: FileSet, *, has_held_out: bool) -> None:
        name, path = file_set.first_name, file_set.first_path
        suffix = path.suffix.lower()
        if len(file_set.files) == 1 and suffix in ARRAY_SUFFIXES and self._add_video_arrays(name, path):
            return
        if parse_frame_index(path) is None:
            return
        can_be_color = has_held_out and suffix in COLOR_SUFFIXES
        if can_be_color and has_color_channels(path):
            self._color_sets.append(file_set)
        elif suffix in (*ARRAY_SUFFIXES, *IMAGE_SUFFIXES) and not is_non_depth_file(path):
            self._depth_sets.append(file_set)
        elif can_be_color and _RENDER_PATTERN.search(file_set.label):  # other gray files are masks or depth
            self._color_sets.append(file_set)

    def _add_video_arrays(self, name: str, path: Path) -> bool:
        """Register the file's depth stack and pose arrays, and return whether it has any."""
        arrays = list_saved_arrays(path)
        if stack := select_depth_array(arrays, ndim=3):
            self._depth_sets.append(FileSet({name: path}, stack))
        # One frame's image that is 12 or 16 pixels wide has the shape of a list of flattened poses.
        is_frame_file = path not in self._top_level_paths and parse_frame_index(path) is not None
        pose_shapes = _MATRIX_SHAPES if is_frame_file else _POSE_SHAPES
        pose_arrays = [
            array
            for array in arrays
            if array.squeezed_shape[1:] in pose_shapes and not _NON_POSE_KEY_PATTERN.search(array.key or "")
        ]
        self._pose_arrays += pose_arrays
        return bool(stack or pose_arrays)


def _select_renders(color_sets: Sequence[FileSet]) -> list[FileSet]:
    """Return the color sets that may be renders. Those that are named like renders take precedence."""
    candidates = [color_set for color_set in color_sets if not _NON_RENDER_PATTERN.search(color_set.label)]
    return [color_set for color_set in candidates if _RENDER_PATTERN.search(color_set.label)] or candidates


def _list_exported_files(record_path: Path) -> list[str]:
    """Return the names of the files that `export` wrote, according to its record."""
    try:
        return list(json.loads(record_path.read_bytes())["sizes"])
    except ValueError, KeyError, TypeError:
        return []


def _remove_duplicate_models(paths: Sequence[Path], video: GroundTruthVideo) -> list[Path]:
    """Keep one of the COLMAP models with equal poses. Undistortion copies a model, and changes only its 2D data."""
    if len(paths) < 2:
        return list(paths)
    distinct_models: dict[Path, dict[int, Array]] = {}
    for path in paths:
        poses = read_predicted_trajectory(path, video, convention=None, fps=None).get_world_from_cameras()
        if not any(_are_poses_equal(poses, other_poses) for other_poses in distinct_models.values()):
            distinct_models[path] = poses
    return list(distinct_models)


def _are_poses_equal(first: dict[int, Array], second: dict[int, Array]) -> bool:
    if first.keys() != second.keys():
        return False
    matrices = np.reshape([(first[frame][:3], second[frame][:3]) for frame in first], (-1, 2, 3, 4))
    column_scales = np.abs(matrices).max(axis=(0, 1, 2), initial=0)  # the translation's unit is arbitrary
    return bool((np.abs(matrices[:, 0] - matrices[:, 1]) <= _EQUAL_POSE_TOLERANCE * column_scales).all())


def has_ground_truth_name(source: Path | SavedArray) -> bool:
    return bool(GROUND_TRUTH_PATTERN.search(get_source_path(source).stem))
