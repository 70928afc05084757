"""Rendering of the dataset card (README.md) from the manifest, and detection of user edits to it.

A card ends with a checksum of its text, so the template can be reworded. A push appends a second checksum, which also
covers local edits and so reveals only those made on the Hub.
"""

import hashlib
import re
from typing import Any, Literal, NamedTuple

import yaml
from msgspec.structs import replace

from c3vd_build.catalog.modalities import COLOR
from c3vd_build.catalog.releases import UNKNOWN, V1
from c3vd_build.catalog.videos import parse_video_name
from c3vd_build.storage.manifest import ROWS_DIRECTORY, SAMPLE_PATH, Manifest, get_mask_path
from c3vd_build.storage.schema import format_column_table
from c3vd_build.utils import templates

_LOCAL_SOURCE_PATTERN = rb"source = os\.getcwd\(\)  # the .* this card"

type _ChecksumKind = Literal["generated", "pushed"]


class _VideoRow(NamedTuple):
    name: str
    split: str
    frame_count: int
    tags: list[str]


def render_card(manifest: Manifest) -> bytes:
    """Render the card as UTF-8 Markdown with YAML front matter."""
    return _append_checksum(_render_text("card.md", manifest), "generated")


def _render_text(template_name: str, manifest: Manifest) -> bytes:
    asset_paths = {asset.path for asset in manifest.assets}
    return templates.render_template(
        template_name,
        front_matter=yaml.safe_dump(build_front_matter(manifest), sort_keys=False, width=200),
        title=_format_title(manifest),
        manifest=manifest,
        settings=manifest.settings,
        sample=SAMPLE_PATH,
        column_table=format_column_table(manifest.settings.layout, manifest.settings.view, manifest.label_modalities),
        has_neighbor_shards=any(video.neighbour_shards for video in manifest.videos.values()),
        shared_shapes=_count_shapes_shared_with_train(manifest),
        flagged_videos=_find_flagged_videos(manifest),
        video_rows=_list_video_rows(manifest),
        gaps=_count_gaps(manifest),
        masks={name: get_mask_path(name) for name in manifest.cameras if get_mask_path(name) in asset_paths},
        credits=list(dict.fromkeys(release.credit_template for release in manifest.releases)),
        has_v1=V1 in manifest.releases,
        has_unknown=UNKNOWN in manifest.releases,
    ).encode()


def build_front_matter(manifest: Manifest) -> dict[str, Any]:
    """Return the card's YAML front matter. `datasets` depends on the key order."""
    shard_hashes = " ".join(shard.sha256 for split in manifest.splits for shard in manifest.get_shards(split))
    total_bytes = sum(split.bytes for split in manifest.splits.values())
    return {
        "license": manifest.license,
        "pretty_name": _format_title(manifest),
        "task_categories": ["depth-estimation"],
        "language": ["en"],
        "tags": ["endoscopy", "colonoscopy", "depth", "pose", "medical"],
        "configs": [
            {
                "config_name": "default",
                # `datasets` keys its cache on this YAML, so without a digest a rebuild serves stale rows.
                "description": f"shards {hashlib.sha256(shard_hashes.encode()).hexdigest()}",
                "data_files": [
                    {"split": name, "path": f"{ROWS_DIRECTORY}/{name}/**/*.parquet"} for name in manifest.splits
                ],
            }
        ],
        "dataset_info": {
            "features": [
                {"name": name, "sequence" if dtype.endswith("[]") else "dtype": dtype.removesuffix("[]")}
                for name, dtype in manifest.columns.items()
            ],
            "splits": [
                {"name": name, "num_bytes": split.bytes, "num_examples": split.rows}
                for name, split in manifest.splits.items()
            ],
            "download_size": total_bytes,
            "dataset_size": total_bytes,
        },
    }


def matches_manifest(card: bytes, manifest: Manifest) -> bool:
    """Return whether a possibly edited card has the manifest's license, data files, features and row counts."""
    front_matter_match = re.match(r"---\r?\n(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        actual = yaml.safe_load(front_matter_match[1]) if front_matter_match else None
    except yaml.YAMLError:
        return False
    expected = build_front_matter(manifest)
    if not isinstance(actual, dict):
        return False
    return all(actual.get(key) == expected[key] for key in ("license", "configs", "dataset_info"))


def adapt_for_repo(card: bytes, repo_id: str) -> bytes:
    """Return the card to push: its example loads `repo_id`, and a trailing checksum reveals edits on the Hub."""
    local_text = _strip_checksum(card, "pushed")
    text, replacement_count = re.subn(_LOCAL_SOURCE_PATTERN, f'source = "{repo_id}"'.encode(), local_text)
    # The import is dropped only if the replaced line was its sole use: a user's example may depend on it.
    if replacement_count and len(re.findall(rb"\bos\b", text)) == 1:
        text = text.replace(b"import os\n\n", b"")
    # An edited card keeps its invalid checksum, so that a build in a clone of the repository backs it up.
    if _has_valid_checksum(local_text, "generated"):
        text = _append_checksum(_strip_checksum(text, "generated"), "generated")
    return _append_checksum(text, "pushed")


def is_unedited_on_hub(card: bytes, reference_card: bytes) -> bool:
    """Return whether `card` matches the checksum of its push, or equals `reference_card` apart from that checksum."""
    is_reference = _strip_checksum(card, "pushed") == _strip_checksum(reference_card, "pushed")
    return is_reference or _has_valid_checksum(card, "pushed")


def is_unedited(card: bytes, manifest: Manifest | None) -> bool:
    """Return whether `card` is known to be as generated, in its local or its pushed form."""
    if _has_valid_checksum(_strip_checksum(card, "pushed"), "generated"):
        return True
    if manifest is None:
        return False
    released_cards = [_render_text("card-0.3.0.md", variant) for variant in (manifest, _clear_suffixed_marks(manifest))]
    if repo_match := re.search(rb'^source = "([\w./-]+)"$', card, re.MULTILINE):
        released_cards = [adapt_for_repo(released, repo_match[1].decode()) for released in released_cards]
    return card in released_cards


def get_backup_name(edited_card: bytes) -> str:
    """Return the file name under which an edited card is kept when it no longer matches the manifest."""
    return f"README.edited-{hashlib.sha256(edited_card).hexdigest()[:8]}.md"


def _clear_suffixed_marks(manifest: Manifest) -> Manifest:
    """Return `manifest` as 0.3.0 rendered it: a video whose name has a suffix has no shape or marks."""
    videos = {
        name: replace(video, shape=None, misaligned=False, debris=False) if parse_video_name(name).has_suffix else video
        for name, video in manifest.videos.items()
    }
    return replace(manifest, videos=videos)


def _format_title(manifest: Manifest) -> str:
    return f"{manifest.releases[0].title} {manifest.settings.layout}"


def _count_shapes_shared_with_train(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """Return, for each split other than train, (number of shapes also in train, number of shapes)."""
    shapes = {
        split: {video.shape for video in manifest.get_videos(split).values() if video.shape}
        for split in manifest.splits
    }
    train = shapes.pop("train", None)
    if train is None:
        return {}
    return {
        split: (len(split_shapes & train), len(split_shapes)) for split, split_shapes in shapes.items() if split_shapes
    }


def _find_flagged_videos(manifest: Manifest) -> dict[str, dict[str, list[str]]]:
    """Return the names of the misaligned and the debris videos, for each split that has any."""
    flagged_videos = {}
    for split in manifest.splits:
        videos = manifest.get_videos(split)
        misaligned = [name for name, video in videos.items() if video.misaligned]
        debris = [name for name, video in videos.items() if video.debris]
        if misaligned or debris:
            flagged_videos[split] = {"misaligned": misaligned, "debris": debris}
    return flagged_videos


def _list_video_rows(manifest: Manifest) -> list[_VideoRow]:
    """Return one row for each stored video in each of its splits."""
    rows = []
    for split in manifest.splits:
        for name, video in manifest.get_videos(split).items():
            frames = video.get_stored_frames(COLOR.name)
            frame_count = sum(len(part.select_frames(frames)) for part in video.parts if part.split == split)
            rows.append(_VideoRow(name, split, frame_count, parse_video_name(name).tags))
    return rows


def _count_gaps(manifest: Manifest) -> dict[str, int]:
    """Return the counts of omitted or incomplete data."""
    videos = manifest.videos.values()
    return {
        "low_motion_rows": sum(video.rows_too_still for video in videos),
        "skipped_rows": sum(video.rows_skipped for video in videos),
        "incomplete_videos": len([video for video in videos if video.missing]),
        "trusted_videos": sum(video.trusted_poses for video in videos),
        "invalid_poses": sum(len(video.get_unreadable_frames("pose")) for video in videos),
        "omitted_videos": len(manifest.left_out),
    }


def _append_checksum(text: bytes, kind: _ChecksumKind) -> bytes:
    return text + f"\n<!-- {kind} by c3vd-build: {hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _strip_checksum(card: bytes, kind: _ChecksumKind) -> bytes:
    return re.sub(rb"\n<!-- %b by c3vd-build: \w+ -->\n" % kind.encode(), b"", card)


def _has_valid_checksum(card: bytes, kind: _ChecksumKind) -> bool:
    return card == _append_checksum(_strip_checksum(card, kind), kind)
