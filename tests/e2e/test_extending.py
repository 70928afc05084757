"""The steps in docs/architecture.md for adding a modality, applied to a copy of the package."""

import os
import shutil
import sys

import numpy as np
from PIL import Image

from support.commands import run_subprocess
from support.constants import PROJECT_ROOT, TRAIN_VIDEO
from support.files import hash_files, read_rows

NEW_MODALITY = """
GLINT = Modality(
    name="glint", column="glint", description="8-bit PNG{of}: 255 on highlights", suffix="glint",
    directory_names=("diffuse",), alias_directory_names=(),
    dtype=np.uint8, channel_count=1, resampling="resample_mask", png_bytes_per_pixel=0,
)
LABEL_MODALITIES = (DEPTH, OCCLUSION, GLINT)"""
PROGRAM = """
import sys, c3vd_build as c
raw, out, older = sys.argv[1:]
c.build(raw, out, size=32, workers=1)
assert c.verify(out).ok and c.verify(older).ok
item = c.FrameDataset(out)[0]
assert item["has_glint"] and (c.flip(item)["glint"] == item["occlusion"][:, ::-1]).all()
assert c.TripletDataset(older)[0]["has_depth"]
try:
    c.build(raw, older)
except c.C3VDError as error:
    print(error)
"""


def test_new_modality_is_built_verified_and_loaded_and_older_datasets_open(
    raw_directory, output_directory, dataset_template, tmp_path
):
    for directory in ("src", "configs"):
        shutil.copytree(PROJECT_ROOT / directory, tmp_path / directory)
    modalities_path = tmp_path / "src/c3vd_build/catalog/modalities.py"
    modalities_path.write_text(
        modalities_path.read_text().replace("\nLABEL_MODALITIES = (DEPTH, OCCLUSION)", NEW_MODALITY)
    )
    (raw_directory / TRAIN_VIDEO / "diffuse").mkdir()
    for path in (raw_directory / TRAIN_VIDEO / "occlusions").iterdir():
        Image.open(path).save(raw_directory / TRAIN_VIDEO / "diffuse" / path.name.replace("occlusion", "glint"))
    older_dataset = shutil.copytree(dataset_template, tmp_path / "older")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    assert "glint" in run_subprocess(
        raw_directory, output_directory, older_dataset, command=[sys.executable, "-c", PROGRAM], env=environment
    )
    assert (
        hash_files(older_dataset) == hash_files(dataset_template)
        and "255 on highlights" in (output_directory / "README.md").read_text()
    )
    np.testing.assert_equal(
        np.array(read_rows(output_directory, TRAIN_VIDEO)[0]["glint"]),
        np.array(read_rows(output_directory, TRAIN_VIDEO)[0]["occlusion"]),
    )
