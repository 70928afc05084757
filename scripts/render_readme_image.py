"""Render docs/demo.jpg from the demo: python scripts/render_readme_image.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from c3vd_build import TripletDataset
from c3vd_build.visualization.html import create_heat_map

SIDE_PX, GAP_PX, CAPTION_PX = 300, 8, 34

with tempfile.TemporaryDirectory() as scratch_directory:
    raw, out = Path(scratch_directory, "raw"), Path(scratch_directory, "out")
    subprocess.run([sys.executable, "-m", "c3vd_build", "demo", out, "--raw", raw], check=True)
    item = TripletDataset(out, stride=3, size=SIDE_PX)[0]
    fisheye = Image.open(raw / item["sequence"] / f"rgb/{item['frame_idx']:04d}.png")
    panels = {"in: fisheye frame": fisheye.resize((SIDE_PX * 5 // 4, SIDE_PX), Image.Resampling.LANCZOS)}

for caption, column in (("out: previous", "rgb_prev"), ("current", "rgb_curr"), ("next", "rgb_next")):
    panels[caption] = Image.fromarray(item[column])
panels["depth, 0 to 100 mm"] = Image.fromarray(create_heat_map(item["depth"] / 0.1, item["valid"]))

image = Image.new(
    "RGB", (sum(panel.width + GAP_PX for panel in panels.values()) + 3 * GAP_PX, SIDE_PX + CAPTION_PX), "white"
)
left = 0
for caption, panel in panels.items():
    image.paste(panel, (left, 0))
    ImageDraw.Draw(image).text((left + 2, SIDE_PX + 5), caption, "black", ImageFont.load_default(20))
    left += panel.width + (GAP_PX if left else 5 * GAP_PX)
image.save(Path(__file__).parents[1] / "docs/demo.jpg", quality=90)
