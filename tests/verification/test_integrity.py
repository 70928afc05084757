"""Detection of missing, modified and inconsistent files."""

import hashlib
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from c3vd_build import verify
from support.commands import build_dataset, run_cli
from support.constants import TRAIN_VIDEO, VAL_VIDEO
from support.files import flip_bit, read_manifest, read_shard
from support.pose_corruptions import scale_translations


def rewrite_shard(root, transform):
    """Simulate a writer bug: transform the train shard, and update its hash in the manifest and the card."""
    (path,) = root.glob("data/train/*/*")
    old_hash = hashlib.sha256(path.read_bytes()).hexdigest()
    pq.write_table(transform(read_shard(path)), path)
    new_hash = hashlib.sha256(path.read_bytes()).hexdigest()
    (root / "manifest.json").write_text((root / "manifest.json").read_text().replace(old_hash, new_hash))
    hashes = " ".join(shard["sha256"] for video in read_manifest(root)["videos"].values() for shard in video["shards"])
    text = (root / "README.md").read_text()
    (root / "README.md").write_text(
        re.sub("shards [0-9a-f]{64}", f"shards {hashlib.sha256(hashes.encode()).hexdigest()}", text)
    )


def replace_column(table, name, values):
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))


def create_pose_transform(transform):
    def transform_table(table):
        poses = transform(np.reshape(table["pose_curr2next"].to_pylist(), (-1, 4, 4)))
        return replace_column(table, "pose_curr2next", poses.reshape(-1, 16).tolist())

    return transform_table


def test_frame_in_two_splits_fails(raw_template, output_directory, tmp_path):
    (tmp_path / "halves.toml").write_text(f'[splits]\ntrain = ["{TRAIN_VIDEO}:0-4"]\ntest = ["{TRAIN_VIDEO}:5-9"]')
    build_dataset(raw_template, output_directory, "--config", tmp_path / "halves.toml")
    assert verify(output_directory).videos[TRAIN_VIDEO].verdict == "pass"
    rewrite_shard(output_directory, lambda table: replace_column(table, "frame_idx_next", [2, 3, 5]))
    problems = verify(output_directory).problems
    assert re.search(r"data/train/.*\.parquet.*\b5\b", problems[0])


@pytest.mark.parametrize(
    ("transform", "detail"),
    [
        (create_pose_transform(np.linalg.inv), "pose_curr2next"),
        (create_pose_transform(lambda poses: poses.swapaxes(-1, -2)), "pose_curr2next"),
        (create_pose_transform(lambda poses: scale_translations(poses, 1000)), "pose_curr2next"),
        (lambda table: replace_column(table, "sequence", [VAL_VIDEO] * 8), VAL_VIDEO),
        (lambda table: table.drop_columns("K"), r"\b20\b"),
        (lambda table: table.slice(1), r"\b7\b.*\b8\b"),
    ],
)
def test_invalid_stored_values_fail(built_dataset, transform, detail):
    rewrite_shard(built_dataset, transform)
    (problem,) = verify(built_dataset).problems
    assert re.search(rf"\.parquet.*{detail}", problem)


@pytest.mark.parametrize("pattern", ["data/val/*/*", "trajectories/*", "assets/*"])
def test_modified_or_missing_file_fails(built_dataset, pattern):
    flip_bit(path := next(built_dataset.glob(pattern)))
    assert re.search(f"{path.name}.*SHA-256", run_cli("verify", built_dataset, exit_code=1))
    path.unlink()
    assert path.name in run_cli("verify", built_dataset, exit_code=1)


def test_mismatched_card_unlisted_shard_and_missing_manifest_fail(built_dataset, tmp_path):
    (built_dataset / "README.md").write_text(
        (built_dataset / "README.md").read_text().replace("num_examples: 8", "num_examples: 9")
    )
    shutil.copy(next(built_dataset.glob("data/train/*/*")), built_dataset / "data/test/leak.parquet")
    output = run_cli("verify", built_dataset, exit_code=1)
    assert "README.md" in output
    assert "data/test/leak.parquet" in output
    assert "manifest.json" in run_cli("verify", tmp_path, exit_code=1)
