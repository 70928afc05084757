"""The `export` function: validation of its options and output directory, and its messages."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from c3vd_build.core.units import LengthUnit
from c3vd_build.errors import BadSettings, IncompatibleDatasetError, OutputConflictError, format_option
from c3vd_build.exporters import FORMATS
from c3vd_build.exporters.base import Exporter
from c3vd_build.exporters.directory import SceneDirectory, reject_conflicts
from c3vd_build.exporters.selection import SceneSelection
from c3vd_build.exporters.writer import ScenePlan, write_scenes
from c3vd_build.loaders.reader import DatasetReader
from c3vd_build.utils.file_status import exists, is_file
from c3vd_build.utils.text import format_list, quote_path
from c3vd_build.utils.types import ProgressCallback, ignore_progress

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    """The result of `export`.

    Attributes:
        written: The directories of the scenes that were written.
        already_there: The directories of the scenes that were already up to date.
        notes: Messages on the videos that were split, and the videos, frames and files that were skipped.
        advice: The scenes' length unit, and instructions for reading their depth correctly.
    """

    written: list[Path]
    already_there: list[Path]
    notes: list[str]
    advice: str


def export(
    out: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    format: str,
    *,
    unit: str | None = None,
    split: str | Sequence[str] | None = None,
    include: str | Sequence[str] | None = None,
    overwrite: bool = False,
    no_depth: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Exported:
    """Write each video that has poses as a scene for SLAM, NeRF or splatting, in `dest/<sequence>`.

    No point comes from a scene's positions 0::8 and 7::8, which 3D Gaussian splatting and EndoGSLAM hold out.

    Args:
        out: The directory of a dataset with a pinhole view.
        dest: The directory for the scenes. It is created if necessary.
        format: "colmap", "3dgs", "nerfstudio", "tum" or "endogslam".
        unit: The unit of poses and points: "m", "cm" or "mm". The default is "m" for "tum", and "mm" for "colmap" and
            "3dgs". The other formats have a fixed unit.
        split: The splits to export. The default is all.
        include: Patterns of the videos to export. The default is all.
        overwrite: Replace the files of an earlier export. Other files are never replaced.
        no_depth: Omit everything derived from the ground-truth surface, and write random initial points.
        progress: Called with the number of frames written and the total.

    Returns:
        The scenes' directories, notes on what was skipped, and instructions for reading the scenes.

    Raises:
        BadSettings: `format` or `unit` is invalid, or `no_depth` is set for a format that requires depth.
        IncompatibleDatasetError: The dataset has a fisheye view, or no selected video has the required labels.
        OutputConflictError: `dest` is a file, holds a different scene and `overwrite` is false, or holds conflicting
            files that no export wrote.
        CorruptDatasetError: A file of the dataset is missing or corrupt.
    """
    exporter_class = _load_exporter_class(format)
    length_unit = _resolve_unit(unit, exporter_class, format)
    if no_depth and exporter_class.requires_depth:
        raise BadSettings(
            f"Format {format!r} requires depth.", f"Omit {format_option('no_depth', True)}, or choose another format."
        )
    reader = DatasetReader(Path(out))
    if reader.manifest.settings.view != "pinhole":
        raise IncompatibleDatasetError(
            f"Cannot export {out}: its view is {reader.manifest.settings.view!r}, expected 'pinhole'.",
            f"Derive a pinhole dataset, and export that: c3vd-build {quote_path(Path(out))} NEW --view pinhole",
        )

    frame_selection = reader.select_frames(split, include)
    scene_selection = SceneSelection(length_unit, requires_depth=exporter_class.requires_depth, no_depth=no_depth)
    for subset in reader.open_videos(frame_selection):
        scene_selection.add_video(subset)
    scenes = scene_selection.scenes
    notes = frame_selection.notes + scene_selection.format_notes()
    if not scenes:
        raise IncompatibleDatasetError(
            "\n  ".join([f"No selected video can be exported in format {format!r}.", *notes])
        )

    exporters = [exporter_class(scene) for scene in scenes]
    notes += _format_omitted_depth_notes(exporters)

    output_directory = Path(dest).expanduser().absolute()
    pending_plans = []
    up_to_date_directories = []
    for exporter in exporters:
        plan = ScenePlan(exporter, SceneDirectory(output_directory / exporter.scene.name))
        if not overwrite and plan.directory.is_up_to_date(plan.fingerprint):
            _logger.debug("Scene %s is up to date", plan.scene.name)
            up_to_date_directories.append(plan.directory.path)
        else:
            pending_plans.append(plan)
    _check_output_directory(output_directory, pending_plans, overwrite=overwrite)

    output_directory.mkdir(parents=True, exist_ok=True)
    notes += write_scenes(pending_plans, progress)
    return Exported(
        written=[plan.directory.path for plan in pending_plans],
        already_there=up_to_date_directories,
        notes=notes,
        advice=_format_usage_hint(exporters, length_unit),
    )


def _load_exporter_class(format_name: str) -> type[Exporter]:
    if format_name not in FORMATS:
        raise BadSettings(f"Invalid {format_option('format', format_name)}.", f"Choose from: {format_list(FORMATS)}.")
    exporter_class: type[Exporter] = resolve_name(f"{__package__}.{FORMATS[format_name]}")
    return exporter_class


def _resolve_unit(unit_name: str | None, exporter_class: type[Exporter], format_name: str) -> LengthUnit:
    units = exporter_class.units
    if unit_name is None:
        return next(iter(units.values()))
    if unit_name in units:
        return units[unit_name]
    if len(units) == 1:
        raise BadSettings(
            f"Format {format_name!r} has a fixed unit, so {format_option('unit', unit_name)} is invalid.",
            f"Omit {format_option('unit')}.",
        )
    raise BadSettings(f"Unknown unit {unit_name!r}.", f"Choose from: {format_list(units)}.")


def _check_output_directory(output_directory: Path, plans: list[ScenePlan], *, overwrite: bool) -> None:
    if is_file(output_directory):
        raise OutputConflictError(
            f"{output_directory} is a file, expected a directory.", "Pass a directory for the scenes."
        )
    # Report unrecorded files first, because `overwrite` does not resolve those conflicts.
    reject_conflicts([path for plan in plans for path in plan.directory.find_conflicts(plan.file_names)])
    if overwrite:
        return
    if existing_names := [plan.scene.name for plan in plans if exists(plan.directory.path)]:
        raise OutputConflictError(
            f"{output_directory} already has different content in {format_list(existing_names)}, "
            "such as an export with other options or from an earlier release.",
            f"Pass {format_option('overwrite', True)}, or choose another directory.",
        )


def _format_omitted_depth_notes(exporters: list[Exporter]) -> list[str]:
    names = [
        exporter.scene.name for exporter in exporters if exporter.scene.has_depth and not exporter.has_depth_images
    ]
    if not names:
        return []
    return [
        f"Omitted the depth images of {format_list(names)}: the trainer's depth loss cannot mask empty pixels. "
        f"To train with depth, build a dataset from the raw data or a fisheye master with "
        f"{format_option('fov', 'auto')}, and export that."
    ]


def _format_usage_hint(exporters: list[Exporter], unit: LengthUnit) -> str:
    unit_name = unit.name.replace("metre", "meter")  # the stored spelling is hashed
    sentences = [f"Poses and points are in {unit_name}."]
    if any(exporter.has_depth_images for exporter in exporters):
        sentences.append(exporters[0].format_usage_hint(unit))
    if not any(exporter.scene.has_depth for exporter in exporters):
        sentences.append("The scenes have no depth, and their initial points are random.")
    elif not exporters[0].requires_depth:
        option = format_option("no_depth", True)
        sentences.append(f"The points come from the ground-truth depth; for a color-only method, pass {option}.")
    return " ".join(sentences)
