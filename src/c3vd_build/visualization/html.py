"""Writing a self-contained HTML page: the preview or the report."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from c3vd_build.errors import C3VDError
from c3vd_build.utils import templates
from c3vd_build.utils.file_status import exists, is_directory
from c3vd_build.utils.types import Array

_SIGNATURE = b'<meta name="generator" content="c3vd-build">'


@dataclass(frozen=True)
class Figure:
    url: str
    caption: str
    scale: tuple[int, str] | None  # of a heat map: the value at the red end, and its unit


def create_figure(rgb: Array, caption: str, scale: tuple[int, str] | None = None) -> Figure:
    return Figure(encode_data_url(resize_to_tile(rgb)), caption, scale)


def check_page_replaceable(page: Path, template: str, option: str) -> None:
    """Called before the work, so that none is wasted."""
    if is_directory(page) or (exists(page) and _SIGNATURE not in page.read_bytes()):
        raise C3VDError(f"{page} exists and is no earlier {template}. Name another file with {option}.")


def write_page(page: Path, template: str, **values: Any) -> None:
    text = templates.render_template(f"{template}.html", tile=TILE_PX, colour_scale=create_color_scale_url(), **values)
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, "utf-8")


TILE_PX = 256

_MOST_LINE_POINTS = 1000


def create_heat_map(fraction: Array, valid: Array | bool = True) -> Array:
    """Values from 0 to 1 as RGB, from blue to red; black where not valid."""
    levels = (np.clip(fraction, 0, 1) * 255).astype(np.uint8)
    rgb = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    return np.asarray(rgb * np.atleast_3d(valid))


def resize_to_tile(image: Array) -> Array:
    height, width = image.shape[:2]
    scale = TILE_PX / max(width, height)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def encode_data_url(rgb: Array) -> str:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 88])
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"


def create_color_scale_url() -> str:
    return encode_data_url(create_heat_map(np.linspace(0, 1, 256)[None].repeat(8, axis=0)))


def project_trajectories(*paths: Array) -> tuple[list[Array], float]:
    """3-D paths in a square of 100, seen along the axis in which they spread least, and how far they span."""
    points = np.concatenate(paths)
    centred = points - points.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)  # the widest spread comes last
    flat = centred @ axes[:, [2, 1]]
    span = float(np.ptp(flat, axis=0).max())
    middle = (flat.min(axis=0) + flat.max(axis=0)) / 2
    placed = (flat - middle) * 90 / max(span, 1e-9) + 50
    return np.split(placed, np.cumsum([len(path) for path in paths])[:-1]), span


def format_polyline(points: Array) -> str:
    """The `points` attribute of an SVG line."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points[:: max(1, len(points) // _MOST_LINE_POINTS)])
