"""A Dataverse dataset as a file system."""

import logging
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Self

import httpx2
import msgspec
from msgspec import Struct

from c3vd_build.errors import BadSettings, RemoteError, format_option
from c3vd_build.sources.filesystems.base import File, Listing
from c3vd_build.sources.filesystems.http import RemoteBlob, check_response, get_client, get_retry_delay_s, send_request
from c3vd_build.sources.layout import classify_path
from c3vd_build.utils.retry import call_with_retry

DOI = "doi:10.7281/T1/JC64MK"
DEFAULT_SERVER = "https://archive.data.jhu.edu"

_LISTING_RETRY_DELAYS_S = (0.5, 2)
_HUB_LICENSE_PATTERN = re.compile(r"cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|mit|apache-2\.0")

_logger = logging.getLogger(__name__)


# The fields of these three structs are named by the Dataverse API.
class Checksum(Struct, frozen=True):
    type: Literal["MD5", "SHA-1", "SHA-256", "SHA-512"]
    value: str

    @property
    def algorithm(self) -> str:
        """The name of `type` in hashlib."""
        return self.type.replace("-", "").lower()


class DataFile(Struct, frozen=True):
    id: int
    filesize: int
    checksum: Checksum


class _FileMetadata(Struct, rename="camel"):
    label: str
    data_file: DataFile
    directory_label: str | None = None


@dataclass(frozen=True)
class DataverseFileSystem:
    """The files of a Dataverse dataset's latest version."""

    server: str
    name: str  # the DOI
    entries: dict[str, DataFile]  # by sanitized relative path
    license: str | None

    @classmethod
    def from_doi(cls, doi: str, server: str | None) -> Self:
        """Fetch the file list of `doi` from `server`, or from DEFAULT_SERVER if that is None."""
        server = (server or DEFAULT_SERVER).rstrip("/")
        if not re.fullmatch(r"https?://[^\s/]+\S*", server):
            raise BadSettings(f"{format_option('server')} must be a URL such as {DEFAULT_SERVER}, not {server!r}.")
        response = _fetch_listing(server, doi)
        try:
            version = response.json()["data"]["latestVersion"]
            file_metadata = msgspec.convert(version["files"], list[_FileMetadata])
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise RemoteError(
                f"{server} did not return a Dataverse file list for {doi}.", _format_manual_download_hint(server, doi)
            ) from error
        entries = {_build_safe_path(metadata): metadata.data_file for metadata in file_metadata}
        _logger.debug("The archive lists %d files for %s", len(entries), doi)
        return cls(server, doi, entries, _parse_license(version.get("license")))

    def format_path(self, path: str = "") -> str:
        return f"{self.name}/{path}"

    def list_files(self) -> Listing:
        files = [
            File(path, entry.filesize, content_version=zlib.crc32(entry.checksum.value.encode()))
            for path, entry in self.entries.items()
            if classify_path(path)
        ]
        return Listing(files)

    def get_blob(self, file: File) -> RemoteBlob:
        return RemoteBlob(
            url=f"{self.server}/api/access/datafile/{self.entries[file.path].id}",
            name=self.format_path(file.path),
            size=file.size,
            rejection_hint=_format_manual_download_hint(self.server, self.name),
        )

    def open_reader(self, files: Sequence[File]) -> AbstractContextManager[Callable[[File], bytes]]:
        return nullcontext(lambda file: self.get_blob(file).read_range((0, file.size)))


def _fetch_listing(server: str, doi: str) -> httpx2.Response:
    url = f"{server}/api/datasets/:persistentId"
    manual_download_hint = _format_manual_download_hint(server, doi)

    def request_listing() -> httpx2.Response:
        request = get_client().build_request("GET", url, params={"persistentId": doi})
        with closing(send_request(request)) as response:
            check_response(response, f"the files of {doi}", manual_download_hint)
            response.read()
        return response

    try:
        return call_with_retry(request_listing, _LISTING_RETRY_DELAYS_S, get_retry_delay_s)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise RemoteError(
            f"Cannot reach {server} ({error}).", f"Check the network and the URL. {manual_download_hint}"
        ) from error


def _format_manual_download_hint(server: str, doi: str) -> str:
    return (
        f"Download some zips manually: open {server}/dataset.xhtml?persistentId={doi} in a browser, save them "
        "in a directory, and run `c3vd-build DIRECTORY OUT`. Then delete them and repeat; each build lists the "
        "videos that are still missing. For scripted access, contact JHU Data Services."
    )


def _parse_license(license_field: Any) -> str | None:
    """Return the Hub identifier of a listing's license, "other" for custom terms, or None if there is none."""
    if isinstance(license_field, dict):
        names = [license_field.get("rightsIdentifier"), license_field.get("name")]
    else:
        names = [license_field]  # older servers send only the name
    identifiers = [re.sub(r"\s+", "-", name.strip().lower()) for name in names if isinstance(name, str)]
    identifiers = [identifier for identifier in identifiers if identifier not in ("", "none")]
    for identifier in identifiers:
        if identifier == "cc0":
            return "cc0-1.0"
        if _HUB_LICENSE_PATTERN.fullmatch(identifier):
            return identifier
    return "other" if identifiers else None


def _build_safe_path(metadata: _FileMetadata) -> str:
    """Join the server's untrusted labels into a relative path with no parent reference, root or drive."""
    parts = re.split(r"[/\\]", f"{metadata.directory_label or ''}/{metadata.label}")
    return "/".join(re.sub(r'[\x00-\x1f:*?"<>|]', "_", part) for part in parts if part.strip(". "))
