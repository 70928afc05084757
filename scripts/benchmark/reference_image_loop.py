"""PSNR and SSIM of rendered views as the papers' code computes them: scikit-image and one process.

python scripts/benchmark/reference_image_loop.py COLOR_PNGS RENDERS
"""

import sys
from pathlib import Path

import numpy as np
from skimage.io import imread
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

results = []
for path in sorted(Path(sys.argv[1]).glob("*/*.png")):
    true, rendered = imread(path), imread(Path(sys.argv[2], path.parent.name, path.name))
    ssim = structural_similarity(
        true, rendered, channel_axis=2, data_range=255, gaussian_weights=True, use_sample_covariance=False
    )
    results.append([peak_signal_noise_ratio(true, rendered), ssim])
print(*np.mean(results, axis=0))
