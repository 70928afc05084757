"""Regenerate the dataset, on any machine where c3vd-build is installed.

python scripts/regenerate.py check DIR               builds the demo twice, compares the bytes, and verifies it
python scripts/regenerate.py preflight OUT REPO_ID   checks the token, the repo, RAW and the disk; changes nothing
python scripts/regenerate.py build OUT               builds, verifies and writes the preview; runs without HF_TOKEN
python scripts/regenerate.py push OUT REPO_ID
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import c3vd_build
from c3vd_build.errors import OptionStyle, option_style
from c3vd_build.hub.client import HubClient
from c3vd_build.hub.plan import DatasetOutline, RemoteBranch, check_outline
from c3vd_build.sources.filesystems.dataverse import DOI


def run_cli(*arguments, with_token=False):
    environment = {key: value for key, value in os.environ.items() if with_token or key != "HF_TOKEN"}
    if status := subprocess.call([sys.executable, "-m", "c3vd_build", *map(str, arguments)], env=environment):
        sys.exit(status)


def check_reproducibility(directory):
    one_worker, two_workers = directory / "one-worker", directory / "two-workers"
    if one_worker.exists() or two_workers.exists():
        sys.exit(f"{directory} holds an earlier check, which would not be built again. Pass a new directory.")
    run_cli("demo", one_worker, "--frames", 3, "--workers", 1)
    run_cli("demo", two_workers, "--frames", 3, "--workers", 2)
    first, second = (
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*") if ".c3vd-build" not in path.parts}
        for root in (one_worker, two_workers)
    )
    if different := sorted(str(path) for path in first | second if first.get(path) != second.get(path)):
        sys.exit(f"The two builds differ in: {', '.join(different)}")
    print(f"Both builds have the same {len(first)} files.")
    verify_and_preview(two_workers)


def run_preflight_checks(out, repo_id, raw, **options):
    """Check in advance what would otherwise fail after hours of building."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    if workspace and out.resolve().is_relative_to(Path(workspace).resolve()):
        sys.exit(f"{out} is inside GITHUB_WORKSPACE, which the next checkout deletes. Pass a directory outside it.")
    client = HubClient(repo_id)
    report = c3vd_build.build(raw or DOI, out, dry_run=True, **drop_empty_options(options))
    plan, stored_manifest = report.plan, report.manifest
    videos = {*plan.videos, *(stored_manifest.videos if stored_manifest else ())}
    outline = DatasetOutline(
        out, plan.dataset_settings, plan.settings.splits, videos, stored_manifest.excluded if stored_manifest else ()
    )
    branch = RemoteBranch.from_snapshot(client, client.fetch_snapshot("main"))
    check_outline(branch, outline, overwrite=options["overwrite"], prune=options["prune"])
    if report.lack_of_room:
        sys.exit(report.lack_of_room)
    print(f"The token may write to {repo_id}, and the disk has space for {len(report.changes.to_build)} videos.")


def build_dataset(out, raw, **options):
    run_cli("build", *format_flags(options), "--", raw or DOI, out)
    verify_and_preview(out)


def push_dataset(out, repo_id, **options):
    run_cli("push-to-hub", *format_flags(options), "--", out, repo_id, with_token=True)


def verify_and_preview(out):
    run_cli("verify", out)
    run_cli("preview", out)


def drop_empty_options(options):
    """Return the options that have a value. The workflow passes an empty string for a blank input."""
    return {name: value for name, value in options.items() if value}


def format_flags(options):
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in drop_empty_options(options).items()
    ]


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    source, switches = ["--raw", "--config", "--include", "--server"], ["--prune", "--overwrite"]
    for step_name, step, names in (
        ("check", check_reproducibility, ["directory"]),
        ("preflight", run_preflight_checks, ["out", "repo_id", *source, *switches]),
        ("build", build_dataset, ["out", *source, *switches]),
        ("push", push_dataset, ["out", "repo_id", *switches]),
    ):
        command = steps.add_parser(step_name)
        command.set_defaults(step=step)
        for name in names:
            if name in switches:
                command.add_argument(name, action="store_true")
            else:
                command.add_argument(name, type=expand_path if name in ("directory", "out") else str)
    return vars(parser.parse_args(argv))


def expand_path(text):
    return Path(text).expanduser()


def main(argv):
    arguments = parse_arguments(argv)
    try:
        with option_style.set(OptionStyle.FLAG):
            arguments.pop("step")(**arguments)
    except c3vd_build.C3VDError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
