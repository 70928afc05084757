"""Median-scaled depth metrics as the papers' code computes them: Pillow, NumPy and one process.

python scripts/benchmark/reference_scoring_loop.py DEPTH_PNGS PREDICTIONS
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

results = []
for path in sorted(Path(sys.argv[1]).glob("*/*.png")):
    true = np.array(Image.open(path)).astype(np.float32) / 65535 * 100
    predicted = np.load(Path(sys.argv[2], path.parent.name, f"{path.stem}.npy"))
    scored = (true > 0.001) & (true < 100)
    true, predicted = true[scored], predicted[scored]
    predicted = np.clip(predicted * np.median(true) / np.median(predicted), 0.001, 100)
    ratio = np.maximum(true / predicted, predicted / true)
    results.append(
        [
            np.mean(np.abs(true - predicted) / true),
            np.mean((true - predicted) ** 2 / true),
            np.sqrt(np.mean((true - predicted) ** 2)),
            np.sqrt(np.mean((np.log(true) - np.log(predicted)) ** 2)),
            np.mean(np.abs(true - predicted)),
            *(np.mean(ratio < 1.25**power) for power in (1, 2, 3)),
        ]
    )
print(np.mean(results, axis=0))
