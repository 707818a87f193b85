"""A small Hugging Face Hub on loopback, for the real client libraries to talk to.

    with serve_hub(tmp_path) as hub:
        hub.commit("allenai/c4", {"README.md": card(...), "en/c4-train.0.json.gz": data})
        tokenmill.build("hf://datasets/allenai/c4", ...)

It is an ordinary web server too: `hub.put(name, data)` returns a URL.
"""

import hashlib
import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

PAGE = 3  # entries in a page of a listing
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)/?(.*))?)?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


def card(configs):
    """A README.md for {config: {split: pattern}}."""
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(listed)}\n---\nA dataset.\n".encode()


def _sha(data):
    return hashlib.sha1(data).hexdigest()


def _entries(files):
    entries = {}
    for name, data in files.items():
        entries[name] = {"type": "file", "oid": _sha(data), "size": len(data), "path": name}
        while name := name.rpartition("/")[0]:
            entries[name] = {"type": "directory", "oid": "0" * 40, "size": 0, "path": name}
    return entries


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repository -> branch or commit -> (commit, files)
        self.tokens = {}  # gated repository -> the token that opens it
        self.web = {}
        self.ranges = True
        self.requests = []  # (method, path, bytes sent)
        self.faults = []
        self.quota = itertools.count()  # an item for each call that the API still allows
        self.authorizations = set()

    def commit(self, repo, files, branch="main"):
        commit = _sha(repr((repo, sorted(files.items()))).encode())
        self.revisions.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    def put(self, name, data):
        self.web[f"/{name}"] = data
        return f"{self.url}/{name}"

    def fail(self, pattern, *faults):
        """Answer the next GETs that match with a status, "limit", "drop", "cut" or "short"."""
        self.faults += [(pattern, fault) for fault in faults]

    def sent(self, pattern):
        return sum(size for _, path, size in self.requests if re.search(pattern, path))

    def handle_error(self, request, client_address):
        """Clients hang up when they have seen enough."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub = self.server
        hub.authorizations.add(self.headers.get("Authorization"))
        due = [f for f in hub.faults if self.command == "GET" and re.search(f[0], self.path)]
        self.fault = due[0][1] if due else None
        if due:
            hub.faults.remove(due[0])
        path = urlsplit(self.path).path
        if self.fault == "drop":
            self.connection.close()
        elif (path.startswith("/api/") and next(hub.quota, None) is None) or self.fault == "limit":
            self.reply(429, b"{}", {"RateLimit": '"api";r=0;t=280'})
        elif isinstance(self.fault, int):
            self.reply(self.fault, b"{}", {"Retry-After": "0"})
        elif unquote(path) in hub.web:
            self.file(hub.web[unquote(path)], {})
        elif match := _API.fullmatch(path) or _RESOLVE.fullmatch(path):
            self.repository(*(part and unquote(part) for part in match.groups()))
        else:
            self.reply(404, b"{}")

    do_HEAD = do_POST = do_GET

    def repository(self, repo, action, revision, path):
        hub = self.server
        if repo not in hub.revisions:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.revisions[repo]:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repo][revision or "main"]
        gated = repo in hub.tokens
        locked = gated and self.headers.get("Authorization") != f"Bearer {hub.tokens[repo]}"
        if locked and action in ("resolve", "auth-check"):
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if action == "resolve" and path in files:
            return self.file(files[path], {"X-Repo-Commit": commit})
        if action == "tree" and (not path or any(name.startswith(f"{path}/") for name in files)):
            return self.tree(files, path)
        if action == "paths-info":  # how clients before 0.34 ask about a file
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            entries = _entries(files)
            found = [entries[name] for name in parse_qs(form)["paths"] if name in entries]
            return self.reply(200, json.dumps(found).encode())
        if action == "commits":  # and about the dataset's own folder
            date = "2024-01-01T00:00:00.000Z"
            listed = [{"id": commit, "authors": [], "date": date, "title": "", "message": ""}]
            return self.reply(200, json.dumps(listed).encode())
        if action in ("resolve", "tree"):
            missing = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.reply(404, b"{}", missing)
        info = {"id": repo, "sha": commit, "gated": gated and "auto"}
        return self.reply(200, json.dumps(info).encode())

    def tree(self, files, folder):
        query = parse_qs(urlsplit(self.path).query)
        recursive = query.get("recursive", [""])[0].lower() == "true"
        entries = _entries(files)
        prefix = folder and f"{folder}/"
        inside = [
            entry
            for name, entry in sorted(entries.items())
            if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :])
        ]
        start = int(query.get("cursor", [0])[0])
        link = f"{urlsplit(self.path).path}?recursive={recursive}&cursor={start + PAGE}"
        more = {"Link": f'<{self.server.url}{link}>; rel="next"'} if inside[start + PAGE :] else {}
        self.reply(200, json.dumps(inside[start : start + PAGE]).encode(), more)

    def file(self, data, headers):
        headers["ETag"] = f'"{_sha(data)}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or not self.server.ranges:
            return self.reply(200, data, headers)
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.reply(206, data[start:stop], headers)

    def reply(self, status, body, headers=None):
        half = body[: len(body) // 2]
        self.send_response(status)
        self.send_header("Content-Length", len(half if self.fault == "short" else body))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        sent = b"" if self.command == "HEAD" else half if self.fault in ("cut", "short") else body
        self.server.requests.append((self.command, self.path, len(sent)))
        self.end_headers()
        self.wfile.write(sent)


@contextmanager
def serve_hub(scratch):
    """Run a Hub, and point this process and its children at it, with empty caches and no token."""
    import datasets.config
    import huggingface_hub.constants as constants
    from huggingface_hub import HfFileSystem, file_download

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        home = scratch / "hf-home"
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HOME", str(home))
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` calls a counter on S3
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            patch.delenv(name, raising=False)
        # The libraries read the environment once, on import.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # 0.x
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
        patch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", home / "downloads")
        HfFileSystem.clear_instance_cache()  # an earlier one may hold the last Hub's address
        try:
            yield hub
        finally:
            hub.shutdown()
