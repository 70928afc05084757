"""The commands for a built dataset: `verify`, `preview`, `remove`, `export` and `push-to-hub`."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from c3vd_build.cli.common import PATH, include_option, json_option, print_lines, show_progress
from c3vd_build.errors import CorruptDatasetError
from c3vd_build.exporters import FORMATS
from c3vd_build.utils.text import format_byte_size, format_count

if TYPE_CHECKING:
    from c3vd_build.hub.push import PushReport
    from c3vd_build.verification.geometry import ReprojectionErrors
    from c3vd_build.verification.verify import Verification


@click.command("verify")
@click.argument("out", type=PATH)
@json_option
def run_verify(out: Path, as_json: bool) -> None:
    """Check a dataset's files and geometry."""
    from c3vd_build.verification.verify import verify

    with show_progress("Checking", "B") as progress:
        result = verify(out, progress=progress)
    if as_json:
        print_lines([msgspec.json.format(msgspec.json.encode(result)).decode()])
    else:
        print_lines(_format_verification_summary(result))
    if not result.ok:
        raise CorruptDatasetError("\n  ".join([f"{out} failed verification:", *result.problems]))


@click.command("preview")
@click.argument("out", type=PATH)
@click.option(
    "--output", "-o", "output_path", type=PATH, metavar="FILE", help="HTML file to write.  [default: OUT/preview.html]"
)
def run_preview(out: Path, output_path: Path | None) -> None:
    """Write one HTML page with sample images of every video."""
    from c3vd_build.visualization.preview import write_preview

    output_path = output_path or out / "preview.html"
    write_preview(out, output_path)
    print_lines([f"Wrote {output_path}. Open it in a browser."])


@click.command("remove", short_help="Delete videos from a dataset.")
@click.argument("out", type=PATH)
@click.argument("patterns", nargs=-1, required=True, metavar="GLOB...")
def run_remove(out: Path, patterns: tuple[str, ...]) -> None:
    """Delete videos from a dataset, and exclude them from later builds.

    Each GLOB matches video names, or tags if it has the form tag:NAME.
    """
    from c3vd_build.pipeline.remove import remove_videos

    print_lines(remove_videos(out, patterns))


@click.command("export")
@click.argument("out", type=PATH)
@click.argument("dest", type=PATH)
@click.option("--format", "format_name", type=click.Choice(list(FORMATS)), required=True, help="Output format.")
@click.option(
    "--unit",
    type=click.Choice(["m", "cm", "mm"]),
    help="Length unit of poses and points.  [default: m for tum, else mm]",
)
@click.option("--split", "splits", multiple=True, metavar="NAME", help="Export this split; repeatable.  [default: all]")
@include_option
@click.option("--overwrite", is_flag=True, help="Replace the files of an earlier export, and no others.")
@click.option("--no-depth", is_flag=True, help="For color-only methods: omit depth, and use random initial points.")
def run_export(
    out: Path,
    dest: Path,
    format_name: str,
    unit: str | None,
    splits: tuple[str, ...],
    include: tuple[str, ...],
    overwrite: bool,
    no_depth: bool,
) -> None:
    """Write each video as a scene for SLAM, NeRF or splatting."""
    from c3vd_build.exporters.export import export

    with show_progress("Exporting", " frames") as progress:
        result = export(
            out,
            dest,
            format_name,
            unit=unit,
            split=splits or None,
            include=include or None,
            overwrite=overwrite,
            no_depth=no_depth,
            progress=progress,
        )
    print_lines(result.notes)
    if result.already_there:
        print_lines([f"Already exported: {format_count(len(result.already_there), 'scene')}."])
    print_lines([f"Wrote {format_count(len(result.written), 'scene')} to {dest}. {result.advice}"])


@click.command("push-to-hub")
@click.argument("out", type=PATH)
@click.argument("repo_id")
@click.option("--public", is_flag=True, help="Make a new repo public.  [default: private]")
@click.option("--revision", default="main", show_default=True, metavar="BRANCH", help="The branch to update.")
@click.option(
    "--overwrite", is_flag=True, help="Push even if the repo has different settings, more frames or unrelated content."
)
@click.option("--prune", is_flag=True, help="Delete videos that the repo has and OUT does not.")
@click.option("--dry-run", is_flag=True, help="Run all checks and print the planned changes, without pushing.")
def run_push(out: Path, repo_id: str, **options: Any) -> None:
    """Upload a dataset to the Hugging Face Hub.

    REPO_ID is USER/NAME. The token comes from `hf auth login` or HF_TOKEN. Run it again to resume.
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # one bar shows the entire push
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from c3vd_build.hub.push import push  # after the variables, which huggingface_hub reads on import

    def print_plan(report: PushReport) -> None:
        print_lines(_format_push_plan(report, out, repo_id, options["revision"]))

    with show_progress("Checking", "B") as check_progress, show_progress("Uploading", "B") as upload_progress:
        report = push(
            out, repo_id, on_start=print_plan, check_progress=check_progress, upload_progress=upload_progress, **options
        )
    if options["dry_run"]:
        print_lines(["Dry run: nothing was changed."])
    else:
        print_lines([f"{'Already up to date' if report.was_up_to_date else 'Pushed'}: {report.url}"])


def _format_verification_summary(result: Verification) -> Iterator[str]:
    if not result.videos:
        return
    yield "Files: hashes, columns, counts and splits are valid."
    yield "Reprojection errors with the stored poses, and in parentheses with no motion:"
    width = max(map(len, result.videos))
    yield f"  {'video':{width}}  {'depth in mm':16}  {'color in %':14}  {'mm from mesh':12}  result"
    for name, geometry in result.videos.items():
        depth_errors = _format_reprojection_errors(geometry.depth_mm, decimals=4)
        color_errors = _format_reprojection_errors(geometry.colour, decimals=2)
        mesh_distance = "-" if geometry.mesh_mm is None else f"{geometry.mesh_mm:.4f}"
        status = {"pass": "pass", "fail": "FAIL", "unknown": geometry.reason}[geometry.verdict]
        yield f"  {name:{width}}  {depth_errors:16}  {color_errors:14}  {mesh_distance:12}  {status}"
    counts = Counter(geometry.verdict for geometry in result.videos.values())
    yield f"Geometry: {counts['pass']} passed, {counts['fail']} failed, {counts['unknown']} inconclusive."
    yield from (f"{name}: {geometry.mesh_note}" for name, geometry in result.videos.items() if geometry.mesh_note)
    if missing := result.missing:
        yield f"Still missing from the release, {format_count(len(missing), 'video')}: {', '.join(missing)}."
    for name, (frame_count, published_count) in result.shorter.items():
        yield f"Shorter than published: {name} has {frame_count:,} of {format_count(published_count, 'frame')}."


def _format_reprojection_errors(errors: ReprojectionErrors | None, decimals: int) -> str:
    return f"{errors.warped:.{decimals}f} ({errors.no_motion:.{decimals}f})" if errors else "-"


def _format_push_plan(report: PushReport, out: Path, repo_id: str, branch: str) -> Iterator[str]:
    dataset_size = format_byte_size(sum(file.bytes for file in report.manifest.files))
    yield f"{out} is complete: {dataset_size}, license {report.manifest.license}."
    repo_state = "new" if report.is_new_repo else "existing"
    visibility = "private" if report.is_private else "public"
    upload_size = format_byte_size(sum(file.bytes for file in report.to_send))
    yield (
        f"To the {repo_state} {visibility} repo {repo_id}, branch {branch}: "
        f"{format_count(len(report.to_send), 'file')} to send ({upload_size}), {len(report.to_delete)} to delete."
    )
    yield from report.notes
