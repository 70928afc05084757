"""Benchmarks of scoring, against the papers' loops on the same depth and color in PNG files."""

import json
import os
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from benchmark import inputs
from benchmark.harness import CLI_COMMAND, compute_median_ratio, time_build, time_command, warm_page_cache
from c3vd_build.catalog.modalities import COLOR, DEPTH
from c3vd_build.loaders.reader import DatasetReader
from c3vd_build.synthetic import colon
from c3vd_build.synthetic.writer import VIDEO_NAMES, write_raw_videos

BENCHMARK_DIRECTORY = Path(__file__).parent


def measure_against_reference_loop(benchmark):
    for video_count in (1, 10):
        time_build(
            benchmark.link_raw_videos(video_count, benchmark.frame_count),
            out := benchmark.reset_scratch_path(),
            "--layout",
            "frames",
        )
        depth, inverse, truth = (
            inputs.create_once(benchmark.work_directory / f"{name}-{video_count}", partial(write, out))
            for name, write in (
                ("predictions", write_predictions),
                ("inverse-predictions", partial(write_predictions, power=-1)),
                ("published-depth", _write_published_depth),
            )
        )
        evaluate = partial(time_command, *CLI_COMMAND, "evaluate", warm_page_cache(out), "--split", "train")
        loop = partial(
            time_command,
            sys.executable,
            BENCHMARK_DIRECTORY / "reference_scoring_loop.py",
            warm_page_cache(truth),
            warm_page_cache(depth),
        )
        commands = {"evaluate": partial(evaluate, depth, "--align=median"), "Scorer": partial(time_scorer, out, depth)}
        rounds = [[run() for run in (loop, *commands.values())] for _ in range(benchmark.repeat_count)]
        reference_runs, *our_runs = zip(*rounds, strict=True)
        for label, runs in zip(commands, our_runs, strict=True):
            print(
                f"  {label}, {video_count * benchmark.frame_count} frames, median: "
                f"{statistics.median_high(runs).seconds:.2f} s against the loop's "
                f"{statistics.median_high(reference_runs).seconds:.2f} s, "
                f"{compute_median_ratio(reference_runs, runs):.2f}x; "
                f"{max(run.largest_process_mb for run in runs):.0f} MB largest process"
            )
        result = benchmark.measure("evaluate", partial(evaluate, depth, "--json")).output
        benchmark.measure("evaluate --inverse", partial(evaluate, warm_page_cache(inverse), "--inverse"))
        benchmark.measure("evaluate --align video-median", partial(evaluate, depth, "--align=video-median"))
        benchmark.measure(
            "evaluate --report", partial(evaluate, depth, "--report", benchmark.reset_scratch_path("report.html"))
        )
        files = [benchmark.reset_scratch_path(f"{name}.json") for name in "abc"]
        for file in files:
            file.write_text(result)
        benchmark.measure("compare three results", partial(time_command, *CLI_COMMAND, "compare", *files))


def time_scorer(out, predictions):
    return time_command(sys.executable, BENCHMARK_DIRECTORY / "scorer_loop.py", out, predictions)


def measure_image_scoring(benchmark):
    """Time PSNR, SSIM and MS-SSIM of ten videos' renders, against a scikit-image loop that computes the first two."""
    video_count = 10
    out = benchmark.reset_scratch_path()
    time_build(benchmark.link_raw_videos(video_count, benchmark.frame_count), out, "--layout", "frames")
    truth = inputs.create_once(benchmark.work_directory / "true-color", partial(_write_true_color, out))
    renders = inputs.create_once(benchmark.work_directory / "renders", partial(write_renders, out))
    for directory in (out, truth, renders):
        warm_page_cache(directory)

    evaluate = partial(
        time_command, *CLI_COMMAND, "evaluate", out, renders, "--split=train", "--held-out=0::1", "--json"
    )
    loop = partial(time_command, sys.executable, BENCHMARK_DIRECTORY / "reference_image_loop.py", truth, renders)
    our_runs, reference_runs = zip(*((evaluate(), loop()) for _ in range(benchmark.repeat_count)), strict=True)
    ours, reference = statistics.median_high(our_runs), statistics.median_high(reference_runs)
    print(
        f"  {video_count * benchmark.frame_count} frames, median: {ours.seconds:.2f} s against the loop's "
        f"{reference.seconds:.2f} s, {compute_median_ratio(reference_runs, our_runs):.2f}x; "
        f"{ours.cpu_seconds:.2f} against {reference.cpu_seconds:.2f} CPU s"
    )
    scores = json.loads(ours.output)["image"]["over_frames"]
    reference_psnr, reference_ssim = map(float, reference.output.split())
    print(
        f"  Difference from the loop: {abs(scores['psnr'] - reference_psnr):.1e} dB in PSNR, "
        f"{abs(scores['ssim'] - reference_ssim):.1e} in SSIM"
    )


def _write_true_color(out, directory):
    _write_each_frame(out, directory, ".png", lambda video, frame, path: path.write_bytes(video.read_png(COLOR, frame)))


def write_renders(out, directory):
    """Write the blurred ground truth with Pillow's default PNG encoding, which 3D Gaussian splatting uses."""

    def write(video, frame, path):
        Image.fromarray(video.read_pixels(COLOR, frame)).filter(ImageFilter.GaussianBlur(1.5)).save(path)

    _write_each_frame(out, directory, ".png", write)


def write_predictions(out, directory, power=1):
    """Write the ground truth with an error of up to 10%. With `power=-1`, write its inverse."""

    def write(video, frame, path):
        depth_m = video.read_depth_m(frame)
        error = 1 + 0.1 * np.sin(np.arange(depth_m.shape[1], dtype=np.float32) / 20 + frame)
        np.save(path, (np.where(depth_m > 0, depth_m, np.float32(0.1)) * error) ** power)

    _write_each_frame(out, directory, ".npy", write)


def _write_published_depth(out, directory):
    _write_each_frame(
        out,
        directory,
        ".png",
        lambda video, frame, path: path.write_bytes(inputs.encode_as_published(video.read_png(DEPTH, frame))),
    )


def _write_each_frame(out, directory, suffix, write):
    """Call `write(video, frame, path)` for each frame. Frames with equal depth are hard links, as in the raw input."""
    reader, written = DatasetReader(out), {}
    for subset in reader.open_videos(reader.select_frames()):
        (directory / subset.video.name).mkdir(parents=True)
        for frame in subset.frames:
            path = directory / subset.video.name / f"{frame:06d}{suffix}"
            first = written.setdefault(hash(subset.video.read_png(DEPTH, frame)), path)
            if first == path:
                write(subset.video, frame, path)
            else:
                os.link(first, path)


def measure_surface_scoring(benchmark):
    """Time scoring a million points, near the surface and far from it, against a mesh of 700,000 faces."""
    import trimesh

    raw, out, directory = (
        benchmark.reset_scratch_path("raw"),
        benchmark.reset_scratch_path(),
        benchmark.reset_scratch_path("predictions"),
    )
    write_raw_videos(raw)
    vertices_mm, faces = colon.build_surface_mesh(bands=62)
    obj = colon.format_obj(vertices_mm, faces, np.ones(len(faces), bool))
    (raw / VIDEO_NAMES[2] / "coverage_mesh.obj").write_text(obj)
    time_build(raw, out, "--include", VIDEO_NAMES[2])
    benchmark.measure(f"verify, with {len(faces):,} faces", partial(time_command, *CLI_COMMAND, "verify", out))
    shutil.copytree(out / "trajectories", directory)
    points_mm = trimesh.sample.sample_surface(trimesh.Trimesh(vertices_mm, faces, process=False), 10**6, seed=0)[0]
    noise, center = np.random.default_rng(0).normal(size=points_mm.shape), points_mm.mean(axis=0)
    clouds = {f"{mm} mm of noise": points_mm + mm * noise for mm in (0.1, 3)}
    clouds |= {f"{factor} times the size": center + factor * (points_mm - center) for factor in (0.1, 10)}
    for label, cloud_mm in clouds.items():
        trimesh.PointCloud(cloud_mm / 1000).export(directory / f"{VIDEO_NAMES[2]}.ply")
        benchmark.measure(f"a surface with {label}", partial(time_command, *CLI_COMMAND, "evaluate", out, directory))
