import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from support.commands import run_cli
from support.constants import TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO
from support.files import read_rows


def test_preview_is_self_contained_and_shows_each_video(built_dataset):
    run_cli("preview", built_dataset)
    page = (built_dataset / "preview.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src="|href="|url\()([^")]*)', page))
    assert "<th>val<td>1<td>8" in page
    assert f"<h2>{TRAIN_VIDEO} <small>train, 8 rows, fast, loop</small>" in page
    for name, section in zip((TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO), page.split("<section>")[1:], strict=True):
        assert all(fragment in section for fragment in (name, " mm</span>", "occlusion", "warped into", "<polyline"))
        images = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]*)"', section)]
        assert len(images) == 7
        shown = np.array(images[1].resize((64, 64)), float)
        stored = np.array(read_rows(built_dataset, name)[4]["rgb_curr"])
        assert np.abs(shown - stored).mean() < 3


def test_preview_overwrites_only_generated_page(built_dataset):
    run_cli("preview", built_dataset)
    run_cli("preview", built_dataset)
    (built_dataset / "preview.html").write_text("user content")
    assert "--output" in run_cli("preview", built_dataset, exit_code=1)
    assert (built_dataset / "preview.html").read_text() == "user content"


@pytest.mark.parametrize("pattern", ["data/train/*/*", "trajectories/*"])
def test_corrupt_dataset_error_suggests_verify(built_dataset, pattern):
    path = next(built_dataset.glob(pattern))
    data = path.read_bytes()
    path.write_bytes(data[:100] + bytes(len(data) * 3 // 4) + data[100 + len(data) * 3 // 4 :])
    assert "c3vd-build verify" in run_cli("preview", built_dataset, exit_code=1)
