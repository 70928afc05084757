"""Create and save minimal `evaluate` results as input for `compare`."""

import csv
import io
import json
from pathlib import Path

import numpy as np

SIGNATURE = "view:pinhole-89 | size:512x512 | truth:40fd8d87"
ERRORS = np.array([0.11, 0.19, 0.14, 0.25, 0.16, 0.21, 0.13, 0.18])


def create_result(table="depth.median", signature=SIGNATURE, shapes=None, **metrics):
    """Create a result with one table. Each metric has a value per video, and `shapes` a colon shape index per video."""
    rows = [dict(zip(metrics, values, strict=True)) for values in zip(*metrics.values(), strict=True)]
    names = [f"c1_{'abcdefghijklmnop'[shape]}_t{index}_v1" for index, shape in enumerate(shapes or range(len(rows)))]
    scores = {"videos": dict(zip(names, rows, strict=True))}
    task, _, alignment = table.partition(".")
    if alignment:
        scores, signature = {alignment: scores}, {alignment: signature}
    return {"signature": "", "signatures": {task: signature}, task: scores, "notes": []}


def save_result(path, result, encoding="utf-8"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(result, indent=2), encoding)
    return path


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def list_best_methods(table, metric):
    return [method for method, row in table.rows.items() if metric in row and row[metric].is_best]
