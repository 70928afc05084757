"""The contents of manifest.json."""

import getpass

from support.files import hash_files, read_manifest


def test_manifest_lists_every_file_and_no_local_path(dataset_template):
    manifest = read_manifest(dataset_template)
    videos = manifest["videos"].values()
    files = [file for video in videos for file in (*video["shards"], *video["neighbour_shards"], video["trajectory"])]
    listed_hashes = {
        file["path"]: file["sha256"] for file in files + manifest["assets"] + [video["mesh"] for video in videos]
    }
    assert listed_hashes == hash_files(dataset_template, "*/**/*")
    for name in ("README.md", "manifest.json"):
        assert str(dataset_template.parent) not in (text := (dataset_template / name).read_text())
        assert f"/{getpass.getuser()}" not in text
