"""The `download` command and builds from a DOI, against a loopback Dataverse server."""

import os
import shutil
import signal
import socket
import subprocess
import zipfile

import pytest

from c3vd_build import build
from fakes.archive import FakeArchive
from support.commands import CLI_COMMAND, build_dataset, run_cli, run_subprocess
from support.constants import DOI, TEST_VIDEO, TRAIN_VIDEO, VAL_VIDEO, requires_linux
from support.files import flip_bit, hash_files, read_manifest, stat_files, zip_directory

SELECTED_FILES = [
    "camera_intrinsics.txt",
    *(f"registered_videos/{name}.zip" for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO)),
]


@pytest.fixture
def served_directory(get_shared_directory, raw_template, tmp_path):
    def create_files(directory):
        for name in (TRAIN_VIDEO, VAL_VIDEO, TEST_VIDEO):
            zip_directory(raw_template / name, directory / f"registered_videos/{name}.zip")
        for other in ("registered_videos/c0_cecum_t1_v1", "deformation_videos/c1_cecum_t1_v4", "3D_models/c1_cecum"):
            zip_directory(raw_template / TRAIN_VIDEO, directory / f"{other}.zip")
        shutil.copy(raw_template / "camera_intrinsics.txt", directory)

    return shutil.copytree(get_shared_directory("served", create_files), tmp_path / "served")


@pytest.fixture
def archive(served_directory):
    with FakeArchive(served_directory) as server:
        yield server


def run_download(archive, raw, *options, exit_code=0):
    return run_cli("download", raw, "--server", archive.url, *options, exit_code=exit_code)


def hash_selected_files(served_directory):
    return {path: digest for path, digest in hash_files(served_directory).items() if path in SELECTED_FILES}


@pytest.mark.parametrize("checksum", ["MD5", "SHA-1", "SHA-256", "SHA-512"])
def test_download_fetches_registered_videos_once(served_directory, tmp_path, checksum):
    with FakeArchive(served_directory, checksum) as archive:
        assert "4 files" in run_download(archive, tmp_path / "raw")
        assert "0 files" in run_download(archive, tmp_path / "raw")
    assert hash_files(tmp_path / "raw") == hash_selected_files(served_directory)
    assert len(archive.downloaded_names) == 4
    assert all(agent.startswith("c3vd-build") for agent in archive.user_agents)


def test_download_dry_run_and_patterns(archive, tmp_path):
    listing = run_download(archive, tmp_path / "raw", "--dry-run", "--include", "*_t1_*", "--exclude", "*_v4")
    assert "c0_cecum_t1_v1.zip" in listing and "3 files" in listing
    assert not (tmp_path / "raw").exists() and not archive.downloaded_names
    assert "--include" in run_download(archive, tmp_path / "raw", "--include", "x", exit_code=1)
    listing = run_download(archive, tmp_path / "raw", "--dry-run", "--include", "tag:fast", "--exclude", "tag:loop")
    assert TEST_VIDEO in listing and "2 files" in listing
    assert "polyp" in run_download(archive, tmp_path / "raw", "--exclude", "tag:x", exit_code=2)


@pytest.mark.parametrize("ranges", [True, False])
def test_download_resumes_after_dropped_connections(archive, served_directory, tmp_path, sleep_durations, ranges):
    start = (served_directory / SELECTED_FILES[1]).read_bytes()[:100_000]
    (tmp_path / "raw/registered_videos").mkdir(parents=True)
    (tmp_path / f"raw/{SELECTED_FILES[1]}.part").write_bytes(start)
    archive.supports_ranges, archive.transfers_to_truncate, archive.use_redirects = ranges, 2, ranges
    run_download(archive, tmp_path / "raw")
    assert hash_files(tmp_path / "raw") == hash_selected_files(served_directory)
    if ranges:
        assert archive.bytes_sent == sum((served_directory / path).stat().st_size for path in SELECTED_FILES) - len(
            start
        )


def test_file_with_wrong_checksum_is_removed(archive, served_directory, tmp_path):
    flip_bit(served_directory / SELECTED_FILES[1])
    assert SELECTED_FILES[1] in run_download(archive, tmp_path / "raw", exit_code=1)
    assert set(hash_files(tmp_path / "raw")) == set(SELECTED_FILES) - {SELECTED_FILES[1]}


def test_server_paths_stay_inside_raw_directory(archive, tmp_path):
    for entry, directory in zip(archive.file_entries, ["../..", "/abs", "C:\\..\\..\\x"] * 3, strict=False):
        entry["directoryLabel"] = directory
    run_download(archive, tmp_path / "deep/er/raw")
    assert len(hash_files(tmp_path / "deep")) == len(hash_files(tmp_path / "deep/er/raw")) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"served", "deep"}


@pytest.mark.parametrize("error_response", [(403, "application/json"), (200, "text/html")])
def test_rejection_gives_manual_download_url(archive, tmp_path, error_response):
    archive.file_error_response = error_response
    assert f"{archive.url}/dataset.xhtml" in run_download(archive, tmp_path / "raw", exit_code=1)
    assert f"{archive.url}/dataset.xhtml" in build_dataset(DOI, tmp_path / "out", "--server", archive.url, exit_code=1)
    assert not list(tmp_path.glob("raw/**/*.zip"))


def test_unreachable_server_is_reported(tmp_path, sleep_durations):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "http://127.0.0.1:" in run_cli(
            "download", tmp_path, "--server", f"http://127.0.0.1:{closed.getsockname()[1]}", exit_code=1
        )


def test_doi_build_matches_local_zips(archive, served_directory, output_directory, tmp_path):
    build_dataset(DOI, output_directory, "--server", archive.url, "--workers", 2)
    build_dataset(served_directory, tmp_path / "local")
    assert hash_files(output_directory) == hash_files(tmp_path / "local")
    assert set(read_manifest(output_directory)["left_out"]) == {"c0_cecum_t1_v1", "c1_cecum_t1_v4"}
    assert sorted(archive.downloaded_names) == sorted(
        os.path.basename(path) for path in SELECTED_FILES
    )  # one redirect each
    assert archive.max_active_transfers <= 8
    before = stat_files(output_directory, "data/**/*")
    build_dataset(DOI, output_directory, "--server", archive.url)
    build_dataset(served_directory, output_directory)
    assert stat_files(output_directory, "data/**/*") == before


@pytest.mark.parametrize("order", [str, os.path.basename, lambda name: name[::-1]])
def test_doi_build_fetches_only_required_members(raw_directory, tmp_path, output_directory, dataset_template, order):
    members = {
        path.relative_to(raw_directory / TRAIN_VIDEO).as_posix(): path.read_bytes()
        for path in (raw_directory / TRAIN_VIDEO).rglob("*.*")
    }
    max_bytes = sum(map(len, members.values())) + 10_000  # with the zip's directory and headers
    max_bytes += 6 * len(members["depth/0000_depth.tiff"])  # pose validation reads three pairs first
    for frame in range(10):
        members |= {f"{kind}/{frame:04d}_{kind}.tiff": bytes(200_000) for kind in ("normals", "optical_flow")}
    (tmp_path / "served").mkdir()
    shutil.copy(raw_directory / "camera_intrinsics.txt", tmp_path / "served")
    with zipfile.ZipFile(tmp_path / f"served/{TRAIN_VIDEO}.zip", "w") as archive:
        for name in sorted(members, key=order):
            archive.writestr(name, members[name])
    with FakeArchive(tmp_path / "served") as server:
        build_dataset(DOI, output_directory, "--server", server.url)
    assert server.bytes_sent <= max_bytes
    assert hash_files(output_directory, "data/**/*") == hash_files(dataset_template, "data/train/**/*")


def test_doi_build_survives_dropped_connections_and_expired_urls(archive, output_directory, dataset_template):
    archive.transfers_to_truncate, archive.max_url_uses = 5, 3
    build_dataset(DOI, output_directory, "--server", archive.url)
    assert hash_files(output_directory, "data/**/*") == hash_files(dataset_template, "data/**/*")
    assert archive.transfers_to_truncate == 0 and len(archive.downloaded_names) > 4


def test_transfer_fails_only_without_progress(archive, served_directory, tmp_path, sleep_durations):
    archive.transfers_to_truncate = 20  # more than the retries of one request
    run_download(archive, tmp_path / "raw")
    assert hash_files(tmp_path / "raw") == hash_selected_files(served_directory) and archive.transfers_to_truncate == 0
    archive.file_error_response = (500, "text/html")
    assert "HTTP 500" in run_download(archive, tmp_path / "again", exit_code=1)
    assert 30 < sum(sleep_durations) < 120


def test_doi_build_rejects_corrupt_member(archive, served_directory, output_directory):
    flip_bit(served_directory / SELECTED_FILES[1], -50_000)
    assert SELECTED_FILES[1] in build_dataset(DOI, output_directory, "--server", archive.url, exit_code=1)
    assert set(read_manifest(output_directory)["videos"]) == {VAL_VIDEO, TEST_VIDEO}


def test_doi_build_without_range_support_suggests_download(archive, output_directory):
    archive.supports_ranges = False
    assert "c3vd-build download" in build_dataset(DOI, output_directory, "--server", archive.url, exit_code=1)


def test_restricted_zip_fails_only_its_video(archive, served_directory, output_directory, tmp_path):
    archive.restricted_names = {f"{TRAIN_VIDEO}.zip"}
    for error in (
        run_download(archive, tmp_path / "raw", exit_code=1),
        build_dataset(DOI, output_directory, "--server", archive.url, exit_code=1),
    ):
        assert f"{TRAIN_VIDEO}.zip" in error and "Not authorized to access this object" in error
    assert set(hash_files(tmp_path / "raw")) == set(SELECTED_FILES) - {SELECTED_FILES[1]}
    assert set(read_manifest(output_directory)["videos"]) == {VAL_VIDEO, TEST_VIDEO}


def test_guestbook_error_includes_server_message(archive, output_directory, tmp_path):
    archive.requires_guestbook = True
    for error in (
        run_download(archive, tmp_path / "raw", exit_code=1),
        build_dataset(DOI, output_directory, "--server", archive.url, exit_code=1),
    ):
        assert "A Guestbook response is required" in error and "/dataset.xhtml" in error


def test_retry_after_is_honored_and_reported(archive, served_directory, tmp_path):
    archive.requests_to_rate_limit = 1
    assert "HTTP 429" in run_subprocess("download", tmp_path / "raw", "--server", archive.url)
    assert archive.early_retry_count == 0 and hash_files(tmp_path / "raw") == hash_selected_files(served_directory)


@requires_linux
@pytest.mark.parametrize("stall", ["persistentId", "/store/"])
@pytest.mark.parametrize("command", ["download", DOI])
def test_sigint_interrupts_stalled_request(archive, output_directory, command, stall):
    archive.stall_path = stall
    process = subprocess.Popen(
        [*CLI_COMMAND, command, output_directory, "--server", archive.url], stderr=subprocess.PIPE, text=True
    )
    assert archive.stall_started.wait(60)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=30)[1]  # the stall itself would last for minutes
    assert process.returncode == 130 and errors.count("Interrupted") == 1 and "Traceback" not in errors


def test_concurrent_downloads_write_complete_files(archive, served_directory, tmp_path):
    archive.latency_s = 0.1
    command = [*CLI_COMMAND, "download", tmp_path / "raw", "--server", archive.url]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert hash_files(tmp_path / "raw") == hash_selected_files(served_directory) and len(archive.downloaded_names) == 4


def test_edited_calibration_is_kept(archive, tmp_path):
    run_download(archive, tmp_path / "raw")
    (tmp_path / "raw/camera_intrinsics.txt").write_text("mine")
    assert str(tmp_path / "raw/camera_intrinsics.txt") in run_download(archive, tmp_path / "raw")
    assert (tmp_path / "raw/camera_intrinsics.txt").read_text() == "mine"


def test_archive_license_is_default_card_license(archive, served_directory, output_directory):
    archive.license = {"name": "CC BY-NC-SA 4.0", "uri": "http://creativecommons.org/licenses/by-nc-sa/4.0"}
    build_dataset(DOI, output_directory, "--server", archive.url)
    build_dataset(served_directory, output_directory)
    assert "license: cc-by-nc-sa-4.0\n" in (output_directory / "README.md").read_text()
    build_dataset(served_directory, output_directory, "--license", "other")
    build_dataset(DOI, output_directory, "--server", archive.url)
    assert "license: other\n" in (output_directory / "README.md").read_text()


def test_debug_log_reports_retries_without_signed_urls(archive, output_directory, caplog):
    archive.transfers_to_truncate, archive.max_url_uses = 5, 3
    with caplog.at_level("DEBUG", logger="c3vd_build.sources"):
        build(DOI, output_directory, server=archive.url, size=64, workers=1)
    messages = [record.getMessage() for record in caplog.records if record.name.startswith("c3vd_build.sources")]
    assert any("HTTP 403" in message for message in messages)
    assert not any("/store/" in message for message in messages)
