"""The journal of a commit. It may arrive with a received dataset, so it is untrusted input, as the manifest is."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from c3vd_build.errors import CorruptDatasetError
from c3vd_build.storage.manifest import MANIFEST_FILE, DatasetPath, Manifest
from c3vd_build.storage.migrations import BACKUP_MANIFEST_PATH, decode_manifest
from c3vd_build.storage.trajectory import HEADER_PREFIX
from c3vd_build.utils.file_status import exists, is_file
from c3vd_build.utils.text import remove_regex

_StagedPath = Annotated[str, Meta(pattern=r"^\.c3vd-build/(outbox|work)(/\.?\w[\w.-]*)+\Z")]
_METADATA_PATH = re.compile(r"manifest\.json|README(\.edited-\w+)?\.md|\.c3vd-build/(state|manifest)\.json")
# A directory may be a link to another disk. Behind such a link, only names that a build generates are accepted.
_GENERATED_PATH = re.compile(
    r"(data|frames)/[^/]+/[^/]+/shard-\d+\.parquet|trajectories/[^/]+\.txt|meshes/[^/]+\.obj\.gz"
    r"|assets/(sample|mask-[^/]+)\.png|\.c3vd-build/work/[^/]+/\w{16}/\w{16}\.(shard|neighbours)"
)


class Journal(Struct):
    """The file operations of one commit, with paths relative to the dataset root. The field names are stored."""

    moves: list[tuple[_StagedPath, str]]
    deletions: list[DatasetPath]


def read_journal(path: Path, root: Path) -> Journal | None:
    """Return the journal at `path`, or None if there is none.

    Raises:
        CorruptDatasetError: It cannot be decoded, names a file that does not belong to the dataset in `root`, or
            deletes a file that the resulting manifest lists.
    """
    try:
        journal = msgspec.json.decode(path.read_bytes(), type=Journal)
        for source, destination in journal.moves:
            _validate_source(root, source)
            if not _METADATA_PATH.fullmatch(destination):
                _validate_target(root, msgspec.convert(destination, DatasetPath))
        for deletion in journal.deletions:
            _validate_target(root, deletion)
        _validate_deletions(root, journal)
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError as error:
        raise CorruptDatasetError(
            f"{path} is corrupt or was not written by c3vd-build ({remove_regex(error)}), so it was not applied.",
            "Move it out of the dataset. Then run `c3vd-build verify`, which lists the files that need a repair.",
        ) from error
    return journal


def _validate_deletions(root: Path, journal: Journal) -> None:
    """Reject the deletion of a file that the manifest lists after the journal's moves."""
    if not journal.deletions or (manifest := _read_resulting_manifest(root, journal)) is None:
        return

    def resolve_parent(relative_path: str) -> Path:
        path = root / relative_path
        return path.parent.resolve() / path.name

    listed_paths = {resolve_parent(file.path) for file in manifest.files}
    for deletion in journal.deletions:
        if resolve_parent(deletion) in listed_paths:
            raise ValueError(f"it deletes {deletion}, which the manifest lists")


def _read_resulting_manifest(root: Path, journal: Journal) -> Manifest | None:
    """Return the manifest, or else its backup, as it will be after the journal's moves."""
    destinations: dict[str, str] = {}
    for source, destination in journal.moves:
        destinations.setdefault(source, destination)  # a source no longer exists after its first move
    for manifest_path in (MANIFEST_FILE, BACKUP_MANIFEST_PATH):
        staged_paths = [source for source, destination in destinations.items() if destination == manifest_path]
        for relative_path in (*reversed(staged_paths), manifest_path):
            try:
                content = (root / relative_path).read_bytes()
            except FileNotFoundError, NotADirectoryError:
                continue  # a staged file may be moved already
            return decode_manifest(content, str(root / relative_path))
    return None


def _validate_source(root: Path, relative_path: str) -> None:
    """Reject a link or a directory: once moved, it could redirect the journal's later operations."""
    path = root / relative_path
    if path.is_symlink() or (not is_file(path) and exists(path)):
        raise ValueError(f"{relative_path} is not a regular file")
    private_name, subdirectory, *names = relative_path.split("/")
    base = (root / private_name).resolve() / subdirectory
    if subdirectory == "work" and names[0] == ".meshes":  # a mesh is staged under its video's name
        base = base.resolve()
    if not path.resolve().is_relative_to(base) and not _GENERATED_PATH.fullmatch(relative_path):
        raise ValueError(f"{relative_path} leads out of the dataset through a link")


def _validate_target(root: Path, relative_path: str) -> None:
    path = root / relative_path
    # If the file itself is a link, only the link is replaced or deleted.
    if path.parent.resolve() == root.resolve() / Path(relative_path).parent:
        return
    is_other_text = path.suffix == ".txt" and is_file(path) and not path.read_bytes().startswith(HEADER_PREFIX.encode())
    if is_other_text or not _GENERATED_PATH.fullmatch(relative_path):
        raise ValueError(f"{relative_path} leads through a link to a file that c3vd-build did not write")
