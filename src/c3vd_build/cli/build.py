"""The `build`, `demo` and `download` commands."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from c3vd_build.cli.common import (
    PATH,
    config_option,
    exclude_option,
    include_option,
    print_lines,
    server_option,
    show_progress,
    workers_option,
)
from c3vd_build.config.options import DEFAULT_STRIDE, DEFAULTS, MAX_SIZE_PX, MIN_SIZE_PX, Layout, View
from c3vd_build.errors import OutputConflictError
from c3vd_build.synthetic import DEFAULT_FRAME_COUNT
from c3vd_build.utils.text import format_byte_size, format_count, quote_path

if TYPE_CHECKING:
    from c3vd_build.pipeline.build import Report
    from c3vd_build.sources.filesystems.base import File


def _parse_fov(text: str) -> float | str:
    """Return `text` as a number if it is one. The config loader validates the value."""
    with suppress(ValueError):
        return float(text)
    return text


@click.command("build", short_help="Build a dataset (the default command).")
@click.argument("raw")
@click.argument("out", type=PATH)
@config_option
@click.option(
    "--layout", type=click.Choice(get_args(Layout)), help=f"Contents of each row.  [default: {DEFAULTS.layout}]"
)
@click.option(
    "--view",
    type=click.Choice(get_args(View)),
    help=f"Undistort to a pinhole view, or keep the fisheye pixels.  [default: {DEFAULTS.view}]",
)
@click.option(
    "--size", metavar="N|WxH", help=f"Image size in pixels, {MIN_SIZE_PX} to {MAX_SIZE_PX}.  [default: {DEFAULTS.size}]"
)
@click.option(
    "--fov",
    type=_parse_fov,
    metavar="DEGREES|auto",
    help=f"Horizontal field of view; auto is the widest without invalid pixels.  [default: {DEFAULTS.fov}]",
)
@click.option(
    "--intrinsics", metavar="FILE", help="Calibration file.  [default: the nearest one in RAW, or else built-in]"
)
@click.option(
    "--stride",
    type=int,
    metavar="N",
    help=f"Source frames between a triplet's center and each neighbor.  [default: {DEFAULT_STRIDE}]",
)
@click.option("--fps", type=float, metavar="F", help="Use the stride closest to this frame rate.")
@click.option("--step", type=int, metavar="N", help="Source frames between rows.  [default: the stride]")
@click.option(
    "--source-fps", type=float, metavar="F", help=f"Frame rate of the raw videos.  [default: {DEFAULTS.source_fps}]"
)
@click.option("--first-frame", type=int, metavar="N", help="Frame index of the pose file's first line.")
@click.option(
    "--min-motion", type=float, metavar="MM", help="Drop triplets with less camera translation to either neighbor."
)
@include_option
@exclude_option
@click.option(
    "--license", "--licence", "license", metavar="ID", help="License in the dataset card.  [default: the release's]"
)
@click.option("--shard-rows", type=int, metavar="N", help=f"Maximum rows per shard.  [default: {DEFAULTS.shard_rows}]")
@workers_option
@click.option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster that shares RAW and OUT.")
@server_option
@click.option("--dry-run", is_flag=True, default=None, help="Print the plan and write nothing.")
@click.option(
    "--overwrite",
    is_flag=True,
    default=None,
    help="Replace stored videos even if the settings differ or frames are lost.",
)
@click.option(
    "--prune",
    is_flag=True,
    default=None,
    help="Drop the videos that match --exclude, or without it, all that are absent from RAW or unselected.",
)
@click.option(
    "--skip-bad", is_flag=True, default=None, help="Skip the rows that need a bad file, and exit with status 0."
)
@click.option("--trust-poses", is_flag=True, default=None, help="Build videos that fail pose validation.")
def run_build(raw: str, out: Path, scheduler: str | None, **options: Any) -> None:
    """Build the videos in RAW into the dataset OUT.

    RAW is a directory, a zip file, a DOI, a built dataset's directory, or hf://datasets/USER/NAME[@REVISION].

    Run it again to resume or to add videos. OUT stores its settings, so later builds need no options.
    Without --include, a new dataset selects the registered v2 videos, or all videos if RAW has none of those,
    and later builds select the releases and categories that OUT already contains.
    """
    start_time = time.monotonic()
    with ExitStack() as stack:
        if scheduler:
            from c3vd_build.utils.executors import connect_to_dask

            options["executor"] = stack.enter_context(connect_to_dask(scheduler))
        _build_and_report(raw, out, start_time, options)


@click.command("demo")
@click.argument("out", type=PATH)
@click.option(
    "--frames",
    type=click.IntRange(3, 9999),
    default=DEFAULT_FRAME_COUNT,
    show_default=True,
    metavar="N",
    help="Number of frames per video.",
)
@click.option("--raw", type=PATH, metavar="DIR", help="Keep the raw fisheye videos in this directory.")
@workers_option
def run_demo(out: Path, frames: int, raw: Path | None, workers: int | None) -> None:
    """Build a small synthetic colon into OUT, with no download."""
    from c3vd_build.catalog.releases import SYNTHETIC
    from c3vd_build.storage.directory import DatasetDirectory
    from c3vd_build.synthetic.writer import write_raw_videos

    start_time = time.monotonic()
    directory = DatasetDirectory(out)
    directory.validate_contents()
    manifest = directory.load_manifest()
    if manifest and manifest.releases != [SYNTHETIC]:
        raise OutputConflictError(
            f"{out} contains a dataset of real videos.", "Choose a separate directory for the demo."
        )
    if raw and (raw.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(raw.resolve())):
        raise OutputConflictError(
            f"--raw {raw} and OUT {out} overlap: one contains the other.", "Choose a separate directory for --raw."
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_lines(["Ray-casting a synthetic colon ..."], err=True)
        with show_progress("Ray-casting", " frames") as progress:
            write_raw_videos(raw or Path(temporary_directory), frame_count=frames, progress=progress)
        _build_and_report(raw or temporary_directory, out, start_time, {"workers": workers})


@click.command("download", short_help="Download raw videos, if the archive allows scripted access.")
@click.argument("raw", type=PATH)
@include_option
@exclude_option
@server_option
@click.option("--dry-run", is_flag=True, help="List the files and their sizes, and download nothing.")
def run_download(
    raw: Path, include: tuple[str, ...], exclude: tuple[str, ...], server: str | None, dry_run: bool
) -> None:
    """Download the calibration and the videos' zip files into RAW, if the archive allows scripted access.

    Without --include, it selects the registered v2 videos. Run it again to resume.
    """
    from c3vd_build.catalog.releases import V2
    from c3vd_build.sources.download import download_files, plan_download
    from c3vd_build.sources.filesystems.dataverse import DOI, DataverseFileSystem

    archive = DataverseFileSystem.from_doi(DOI, server)
    plan = plan_download(archive, raw, include, exclude)
    if dry_run:
        print_lines(f"{format_byte_size(file.size):>10}  {file.path}" for file in plan.files_to_fetch)
    print_lines([f"Selected: {_format_file_totals(plan.files)}. To fetch: {_format_file_totals(plan.files_to_fetch)}."])
    print_lines(plan.notes)
    if plan.unselected_video_count:
        print_lines(
            [f"Not selected: {format_count(plan.unselected_video_count, 'video')}; see --include and --exclude."]
        )
    if not dry_run:
        with show_progress("Downloading", "B") as progress:
            download_files(archive, plan.files_to_fetch, raw, progress)
        license_option = "" if archive.license in (None, V2.license) else f" --license {archive.license}"
        print_lines([f"Done. Next: c3vd-build {quote_path(raw)} OUT{license_option}"])


def _build_and_report(raw: str | Path, out: Path, start_time: float, options: dict[str, Any]) -> None:
    """Build with a progress bar, and print the errors and the summary. Exit with status 1 if a video failed."""
    from c3vd_build.cli.build_summary import format_build_summary
    from c3vd_build.pipeline.build import BuildFailed, build

    printed_errors: set[str] = set()

    def print_new_errors(report: Report) -> None:
        label = "Skipped" if report.plan.settings.skip_bad else "Error"
        print_lines((f"{label}: {error}" for error in report.faults if error not in printed_errors), err=True)
        printed_errors.update(report.faults)

    def print_start(report: Report) -> None:
        print_new_errors(report)
        names = report.changes.to_build
        if names and not report.plan.settings.dry_run:
            row_count = sum(report.plan.videos[name].entry.rows for name in names)
            print_lines(
                [f"Building {format_count(row_count, 'row')} from {format_count(len(names), 'video')} ..."], err=True
            )

    has_failed = False
    try:
        with show_progress("Building", " rows") as progress:
            report = build(raw, out, on_start=print_start, progress=progress, **options)
    except BuildFailed as error:
        report, has_failed = error.report, True
    print_lines(format_build_summary(report, out, time.monotonic() - start_time))
    print_new_errors(report)
    if has_failed:
        failure_count = len(report.plan.failures) or len(report.faults)
        print_lines([f"Failed: {format_count(failure_count, 'video')} had bad input; see the errors above."], err=True)
        raise SystemExit(1)


def _format_file_totals(files: Sequence[File]) -> str:
    byte_count = sum(file.size for file in files)
    return f"{format_count(len(files), 'file')}, {format_byte_size(byte_count)}"
