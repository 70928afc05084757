"""A fake Hugging Face Hub with the endpoints that the real client needs to push and stream a dataset."""

import base64
import hashlib
import json
import os
import re
import time
from urllib.parse import unquote, urlsplit

from fakes.server import FakeServer

REPO_ID = "someone/triplets"
TOKEN = "hf_madeUpForTheFakeHub"
_VALID_LICENSES = ["mit", "cc-by-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "other"]
_CREATED_AT = "2020-01-01T00:00:00.000Z"
_NULL_OID = "0" * 40


class FakeHub(FakeServer):
    """Serves the dataset repository REPO_ID, and stores its blobs in `storage_directory`."""

    def __init__(self, storage_directory, use_xet=False):
        super().__init__()
        self.storage_directory = storage_directory
        self.use_xet = use_xet
        self.cas_directory = storage_directory / "cas"  # Xet's content-addressed storage
        self.cas_directory.mkdir(parents=True)

        # Repository state.
        self.is_private = None  # None until the repository exists
        self.refs = {}  # ref name -> commit hash
        self.trees = {}  # commit hash -> path -> file entry
        self.pull_requests = {}  # number -> title, base and status

        # Behavior that tests configure.
        self.token_role = "write"
        self.has_write_access = True
        self.error_injectors = []  # functions (method, path) -> HTTP status to fail with, or None
        self.rate_limit_reset_s = 2  # sent in the RateLimit header of a 429
        self.commit_responses_to_drop = 0  # this many commits are applied but return 504

        # Records that tests assert on.
        self.main_history = []  # the tree of each commit on main
        self.commit_operation_counts = []
        self.uploaded_oids = []  # LFS uploads only
        self.downloaded_paths = set()

    def get_environment(self):
        """Return the environment variables for a subprocess that must use this server."""
        return {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.storage_directory / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "0" if self.use_xet else "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def get_files(self, revision="main"):
        """Return the file entries of `revision`, by path."""
        return self.trees[self._resolve_revision(revision)]

    def read_file(self, path, revision="main"):
        """Return the bytes of a regular or LFS file."""
        return (self.storage_directory / self.get_files(revision)[path]["blob"]).read_bytes()

    def commit_files(self, files):
        """Commit `files`, a dict of bytes by path, directly to main. Create the repository if necessary."""
        entries = {path: self._store_blob(data) for path, data in files.items()}
        self.is_private = bool(self.is_private)
        self._create_commit("main", self.trees.get(self.refs.get("main"), {}) | entries)

    def commit_dataset(self, dataset_directory):
        """Commit a dataset directly to main, for tests that only read from the Hub."""
        paths = [path for path in dataset_directory.rglob("*") if path.is_file() and ".c3vd-build" not in path.parts]
        self.commit_files({path.relative_to(dataset_directory).as_posix(): path.read_bytes() for path in paths})

    def route_request(self, request):
        path = unquote(urlsplit(request.path).path)
        for inject_error in self.error_injectors:
            if status := inject_error(request.command, path):
                return self._send_injected_error(request, status)
        if path.startswith("/lfs/"):
            return self._handle_lfs_upload(request, path.removeprefix("/lfs/"))
        if path == "/api/validate-yaml":
            return self._handle_validate_yaml(request)
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return request.respond(401, {"error": "Invalid credentials"})
        if path == "/api/whoami-v2":
            return request.respond(200, {"name": "someone", "auth": {"accessToken": {"role": self.token_role}}})
        if not self.has_write_access and (path.endswith("/write") or path == "/api/repos/create"):
            return request.respond(403, {"error": "Forbidden"})
        if path == "/api/repos/create":
            return self._handle_create_repo(request)
        return self._route_repo_request(request, path)

    def _route_repo_request(self, request, path):
        match = re.fullmatch(rf"(?:/api)?/datasets/{REPO_ID}(?:\.git)?/?([^/]*)/?(.*)", path)
        if not match or self.is_private is None:
            return request.respond(404, {"error": "Not found"}, {"X-Error-Code": "RepoNotFound"})
        endpoint = match[1] or "revision"
        subpath = match[2] or "main"
        repo_handlers = {
            "auth-check": self._handle_auth_check,
            "branch": self._handle_create_branch,
            "discussions": self._handle_discussions,
            "info": self._handle_lfs_batch,  # info/lfs/objects/batch
            "xet-read-token": self._handle_xet_read_token,
            "xet-write-token": self._handle_xet_write_token,
        }
        if endpoint in repo_handlers:
            return repo_handlers[endpoint](request, subpath)
        revision_handlers = {
            "commit": self._handle_commit,
            "paths-info": self._handle_paths_info,
            "preupload": self._handle_preupload,
            "resolve": self._handle_download,
            "revision": self._handle_repo_info,
            "tree": self._handle_tree,
        }
        handler = revision_handlers[endpoint]
        revision, path_in_repo = re.fullmatch(r"(refs/pr/\d+|[^/]+)/?(.*)", subpath).groups()
        if self._resolve_revision(revision) not in self.trees:
            return request.respond(404, {"error": "No such revision"}, {"X-Error-Code": "RevisionNotFound"})
        return handler(request, revision, path_in_repo)

    def _send_injected_error(self, request, status):
        if status == 502:  # gateways return HTML, not JSON
            return request.respond(502, b"<html>Bad Gateway</html>", {"Content-Type": "text/html"})
        message = "Private repository storage limit reached" if status == 402 else "Injected error"
        headers = {"RateLimit": f'"api";r=0;t={self.rate_limit_reset_s}'} if status == 429 else {}
        return request.respond(status, {"error": message}, headers)

    def _handle_lfs_upload(self, request, oid):
        self.uploaded_oids.append(oid)
        (self.storage_directory / oid).write_bytes(request.body)
        request.respond(200)

    def _handle_validate_yaml(self, request):
        license_id = re.search(r"^license: (.*)", json.loads(request.body)["content"], re.MULTILINE)[1]
        if license_id not in _VALID_LICENSES:
            return request.respond(400, {"errors": [{"message": f'"license" must be one of {_VALID_LICENSES}'}]})
        return request.respond(200, {})

    def _handle_create_repo(self, request):
        if self.is_private is None:
            self.is_private = json.loads(request.body).get("visibility") == "private"
            self._create_commit("main", {})
        request.respond(200, {"url": f"{self.url}/datasets/{REPO_ID}"})

    def _handle_auth_check(self, request, subpath):
        request.respond(200)

    def _handle_create_branch(self, request, branch_name):
        self.refs.setdefault(branch_name, self.refs["main"])
        request.respond(200)

    def _handle_discussions(self, request, subpath):
        if subpath.endswith("/merge"):
            number = int(subpath.partition("/")[0])
            self.pull_requests[number]["status"] = "merged"
            self._create_commit(self.pull_requests[number]["base"], self.get_files(f"refs/pr/{number}"))
            return request.respond(200, {})
        common_fields = {"createdAt": _CREATED_AT, "repo": {"name": REPO_ID, "type": "dataset"}, "isPullRequest": True}
        discussions = [
            {"num": number, **pull_request, **common_fields}
            for number, pull_request in self.pull_requests.items()
            if pull_request["status"] == "open"
        ]
        return request.respond(200, {"count": len(discussions), "start": 0, "discussions": discussions})

    def _handle_lfs_batch(self, request, subpath):
        lfs_objects = json.loads(request.body)["objects"]
        for lfs_object in lfs_objects:
            if not (self.storage_directory / lfs_object["oid"]).exists():
                lfs_object["actions"] = {"upload": {"href": f"{self.url}/lfs/{lfs_object['oid']}"}}
        request.respond(200, {"transfer": "basic", "objects": lfs_objects})

    def _handle_xet_read_token(self, request, subpath):
        headers = {
            "X-Xet-Access-Token": "unused",
            "X-Xet-Token-Expiration": int(time.time()) + 3600,
            "X-Xet-Cas-Url": f"local://{self.cas_directory}",
        }
        request.respond(200, {}, headers)

    def _handle_xet_write_token(self, request, subpath):
        token = {"casUrl": f"local://{self.cas_directory}", "accessToken": "unused", "exp": int(time.time()) + 3600}
        request.respond(200, token)

    def _handle_commit(self, request, revision, path_in_repo):
        header, *operations = (json.loads(line) for line in request.body.splitlines())
        if header["value"].get("parentCommit", self.refs[revision]) != self.refs[revision]:
            return request.respond(412, {"error": "A commit has happened since"})
        tree = dict(self.get_files(revision))
        for operation in operations:
            path = operation["value"]["path"]
            if operation["key"] == "deletedFile":
                del tree[path]
            else:
                tree[path] = self._create_file_entry(operation["key"], operation["value"])
        self.commit_operation_counts.append(len(operations))

        target_ref = revision
        pull_request_number = None
        if "create_pr=1" in request.path:
            pull_request_number = len(self.pull_requests) + 1
            title = header["value"]["summary"]
            self.pull_requests[pull_request_number] = {"title": title, "base": revision, "status": "open"}
            target_ref = f"refs/pr/{pull_request_number}"
        commit_hash = self._create_commit(target_ref, tree)

        if self.commit_responses_to_drop:
            self.commit_responses_to_drop -= 1
            return request.respond(504, {"error": "Gateway timeout"})
        repo_url = f"{self.url}/datasets/{REPO_ID}"
        commit_info = {
            "commitUrl": f"{repo_url}/commit/{commit_hash}",
            "pullRequestUrl": f"{repo_url}/discussions/{pull_request_number}",
            "commitOid": commit_hash,
        }
        return request.respond(200, commit_info)

    def _handle_paths_info(self, request, revision, path_in_repo):
        requested_paths = re.findall(r"paths=([^&]*)", unquote(request.body.decode()))
        request.respond(200, [entry for entry in self._list_entries(revision) if entry["path"] in requested_paths])

    def _handle_preupload(self, request, revision, path_in_repo):
        large_file_mode = "xet" if self.use_xet else "lfs"
        files = []
        for file in json.loads(request.body)["files"]:
            upload_mode = large_file_mode if file["path"].endswith((".parquet", ".png", ".gz")) else "regular"
            files.append({"path": file["path"], "uploadMode": upload_mode, "shouldIgnore": False})
        request.respond(200, {"files": files})

    def _handle_download(self, request, revision, path_in_repo):
        headers = {"X-Repo-Commit": self._resolve_revision(revision)}
        entry = self.get_files(revision).get(path_in_repo)
        if entry is None:
            return request.respond(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        self.downloaded_paths.add(path_in_repo)
        if xet_hash := entry.get("xetHash"):  # the client reads the content from cas_directory
            refresh_url = f"{self.url}/api/datasets/{REPO_ID}/xet-read-token/{revision}"
            headers |= {"ETag": xet_hash, "X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": refresh_url}
            return request.send_headers(200, entry["size"], headers)
        data = self.read_file(path_in_repo, revision)
        status, start, end, range_headers = request.parse_range(len(data))
        return request.respond(status, data[start:end], headers | range_headers | {"ETag": entry["blob"]})

    def _handle_repo_info(self, request, revision, path_in_repo):
        siblings = [{"rfilename": path} for path in self.get_files(revision)]
        commit_hash = self._resolve_revision(revision)
        request.respond(200, {"id": REPO_ID, "sha": commit_hash, "private": self.is_private, "siblings": siblings})

    def _handle_tree(self, request, revision, path_in_repo):
        prefix = f"{path_in_repo}/" if path_in_repo else ""
        entries = [entry for entry in self._list_entries(revision) if entry["path"].startswith(prefix)]
        if path_in_repo and not entries:
            return request.respond(404, {"error": "No such path"}, {"X-Error-Code": "EntryNotFound"})
        if "recursive=true" not in request.path.lower():
            entries = [entry for entry in entries if "/" not in entry["path"].removeprefix(prefix)]
        return request.respond(200, entries)

    def _resolve_revision(self, revision):
        """Return the commit hash of `revision`, which is a ref name or already a hash."""
        return self.refs.get(revision, revision)

    def _list_entries(self, revision):
        """List every directory and file of `revision`, in the tree endpoint's format."""
        files = self.get_files(revision)
        directories = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
        directory_entries = [{"type": "directory", "path": path, "oid": _NULL_OID} for path in sorted(directories)]
        return directory_entries + [{"type": "file", "path": path, **entry} for path, entry in files.items()]

    def _create_commit(self, ref, tree):
        commit_hash = hashlib.sha1(str(len(self.trees)).encode()).hexdigest()
        self.trees[commit_hash] = tree
        self.refs[ref] = commit_hash
        if ref == "main":
            self.main_history.append(tree)
        return commit_hash

    def _create_file_entry(self, operation_type, payload):
        """Return the tree entry for a commit operation that adds a regular, LFS or Xet file."""
        if operation_type == "file":
            return self._store_blob(base64.b64decode(payload["content"]))
        oid, size = payload["oid"], payload["size"]
        if payload["algo"] == "sha256":
            uploaded_size = (self.storage_directory / oid).stat().st_size
            assert uploaded_size == size, f"LFS object {oid} has {uploaded_size} bytes at commit, expected {size}"
            return {"size": size, "oid": _NULL_OID, "blob": oid, "lfs": {"oid": oid, "size": size, "pointerSize": 130}}
        return {"size": size, "oid": _NULL_OID, "xetHash": oid}

    def _store_blob(self, data):
        """Store a regular file under its Git blob hash, and return its tree entry."""
        blob_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        (self.storage_directory / blob_hash).write_bytes(data)
        return {"size": len(data), "oid": blob_hash, "blob": blob_hash}
