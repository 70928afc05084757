"""The `evaluate` and `compare` commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from c3vd_build.cli.common import PATH, config_option, include_option, json_option, print_lines, show_progress
from c3vd_build.config.options import Alignment, Coverage, Metric, PoseConvention, ResizeMode
from c3vd_build.utils.text import format_table

if TYPE_CHECKING:
    from c3vd_build.evaluation.result import Table


@click.command("evaluate", short_help="Score predicted depth, poses, surfaces and rendered views.")
@click.argument("out")
@click.argument("predictions", type=PATH)
@click.option(
    "--split", default=["test"], multiple=True, show_default=True, metavar="NAME", help="Split to score; repeatable."
)
@config_option
@click.option("--protocol", metavar="FILE|NAME", help="A config, of which only the [evaluate] table is used.")
@include_option
@click.option("--step", type=int, default=1, metavar="N", help="Score the frames whose index is a multiple of N.")
@click.option(
    "--held-out",
    metavar="START::STEP",
    help="Score depth and rendered color images on these positions of each video, such as 7::8.",
)
@click.option(
    "--pattern",
    metavar="GLOB",
    help='Pattern of the depth files under <sequence>/, such as "*_disp.npy", or with --held-out of the color files.',
)
@click.option(
    "--covers",
    type=click.Choice(get_args(Coverage)),
    help="Region that a depth image covers: the scored view, its center, or the entire raw fisheye frame.",
)
@click.option(
    "--align",
    type=click.Choice(get_args(Alignment)),
    multiple=True,
    help="Alignment of depth to the ground truth; repeatable.  [default: none and median]",
)
@click.option(
    "--metric", type=click.Choice(get_args(Metric)), multiple=True, help="Additional depth metric; repeatable."
)
@click.option(
    "--inverse/--no-inverse",
    default=None,
    help="Whether the predictions are inverse depth (disparity), which is aligned by median and scale-shift.",
)
@click.option(
    "--resize",
    type=click.Choice(get_args(ResizeMode)),
    help="What is resized if the sizes differ: the prediction as given, the prediction as inverse depth, or the "
    "ground truth.  [default: the protocol's, or else prediction]",
)
@click.option("--unit", metavar="m|cm|mm|N", help="Unit of the depth; N is millimeters per unit.  [default: m]")
@click.option(
    "--poses",
    type=click.Choice(get_args(PoseConvention)),
    help="Convention of the pose matrices; the last two are relative poses.  [default: cam2world]",
)
@click.option("--pose-unit", metavar="m|cm|mm|N", help="Length unit of the poses.  [default: m]")
@click.option("--pose-fps", type=float, metavar="F", help="Frames per second of the timestamps in a TUM file.")
@click.option("--revision", metavar="NAME", help="The branch, tag or commit, if OUT is USER/NAME on the Hub.")
@json_option
@click.option("--report", type=PATH, metavar="FILE", help="Also write an HTML page with tables and images.")
@click.option("--csv", type=PATH, metavar="FILE", help="Also write every frame's scores.")
def run_evaluate(out: str, predictions: Path, as_json: bool, **options: Any) -> None:
    """Score predicted depth, poses, surfaces and rendered views against the dataset OUT.

    \b
    PREDICTIONS contains any of:
      <sequence>/     depth: a .npy, .npz, .pfm, PNG or TIFF for each frame,
                      with the frame index last in its name, or one stack;
                      with --held-out, also rendered color images
      <sequence>.txt  poses: a TUM trajectory, or a matrix on each line;
                      or else a .npy, an .npz or a COLMAP model
      <sequence>.ply  a surface, in the unit and world frame of those poses
    """
    from c3vd_build.evaluation.evaluate import score_predictions
    from c3vd_build.evaluation.result import build_tables, format_signature_lines

    with show_progress("Scoring", " frames") as progress:
        result = score_predictions(out, predictions, progress=progress, **options)
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        for table in build_tables(result):
            print_lines([*_format_score_table(table), ""])
        print_lines([*result["notes"], *format_signature_lines(result)])
        if options["csv"]:
            print_lines([f"Wrote {options['csv']}."])
        if options["report"]:
            print_lines([f"Wrote {options['report']}. Open it in a browser."])
    print_lines([f"Warning: {message}" for message in result["warnings"]], err=True)


@click.command("compare", short_help="Compare the scores of several methods.")
@click.argument("results", nargs=-1, required=True, type=PATH, metavar="RESULT.json...")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["text", "markdown", "csv", "latex"]),
    default="text",
    show_default=True,
    help="Output format of the tables.",
)
@click.option("--metric", multiple=True, metavar="NAME", help="Keep only this column; repeatable.")
@click.option("--group", metavar="NAME", help="Compare only the videos of a tag, such as fast, or of clean or aligned.")
def run_compare(results: tuple[Path, ...], format_name: Any, metric: tuple[str, ...], group: str | None) -> None:
    """Compare methods' scores, with 95% confidence intervals and a paired test against the first.

    Each file contains the output of `evaluate --json`, and its stem names the method.
    """
    from c3vd_build.comparison.compare import compare
    from c3vd_build.comparison.formatters import format_warning_lines

    comparison = compare(results, metric=metric, group=group)
    text = comparison.format(format_name)
    # The file formats are written as UTF-8, regardless of the console's encoding.
    click.echo(text if format_name == "text" else text.encode(), nl=False)
    if format_name == "csv":  # CSV cannot hold the notes and signatures
        for name, table in comparison.tables.items():
            print_lines([f"{name}: {' '.join(table.notes)}", f"Signature: {table.signature}"], err=True)
    print_lines(comparison.notes, err=True)
    if format_name in ("csv", "latex"):  # CSV omits the warnings, and LaTeX has them only as comments
        print_lines(format_warning_lines(comparison.warnings), err=True)


def _format_score_table(table: Table) -> list[str]:
    header = [table.title, *table.columns]
    rows = [[f"  {label}", *cells] for label, cells in table.rows.items()]
    return format_table([header, *rows])
