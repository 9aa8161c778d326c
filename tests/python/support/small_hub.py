"""A Hugging Face hub on loopback, which serves folders and notes what is asked of it."""

import hashlib
import http.server
import json
import re
import shutil
import threading
import urllib.parse
from pathlib import PurePosixPath

_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/models/(?P<name>[^/]+/[^/]+)"
    r"(?:/(?P<question>revision|tree)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class SmallHub:
    def __init__(self):
        self.is_a_mirror = False  # Then it serves files alone, and its errors have no code.
        self.errors = {}  # a status and a code for a path, or with "*" for all
        self.passing_errors = []  # statuses for the next requests, whatever they ask
        self.requests = []
        self.downloads = set()  # of "name/path"
        self._commits = {}  # for each name: revision or commit -> commit and files
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, revision="main"):
        """Takes the folder's files away, so that only the hub has them."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        shutil.rmtree(folder)
        commit = _digest(b"".join(files.values()))
        self._commits.setdefault(name, {}).update(
            dict.fromkeys((revision, commit), (commit, files))
        )
        return name

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, url):
        """The status, the headers and the body."""
        self.requests.append(url)
        if self.passing_errors:
            return self._error(self.passing_errors.pop(0), "")
        url, _, query = url.partition("?")
        asked = _FILE.fullmatch(url) or (None if self.is_a_mirror else _API.fullmatch(url))
        if asked is None:
            return self._error(404, "")
        name, path = asked["name"], urllib.parse.unquote(asked["path"] or "")
        revision = urllib.parse.unquote(asked["revision"] or "main")
        if error := self.errors.get(path) or self.errors.get("*"):
            return self._error(*error)
        if name not in self._commits:
            return self._error(401, "RepoNotFound")
        if revision not in self._commits[name]:
            return self._error(404, "RevisionNotFound")
        commit, files = self._commits[name][revision]
        if asked.re is _API and asked["question"] == "tree":
            return self._tree(files, path, "recursive=true" in query.lower())
        if asked.re is _API:
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return 200, {}, json.dumps(about).encode()
        if path not in files:
            return self._error(404, "EntryNotFound", {"X-Repo-Commit": commit})
        if method == "GET":
            self.downloads.add(f"{name}/{path}")
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[path])}"'}, files[path]

    def _tree(self, files, folder, recursive):
        def is_listed(path):
            return PurePosixPath(folder) in PurePosixPath(path).parents[: None if recursive else 1]

        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
            for path, data in files.items()
            if is_listed(path)
        ]
        return (
            (200, {}, json.dumps(entries).encode())
            if entries
            else self._error(404, "EntryNotFound")
        )

    def _error(self, status, code, headers=None):
        if self.is_a_mirror:
            return 404 if status == 401 else status, {}, b""
        return status, {"X-Error-Code": code} | (headers or {}), b""


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(self.command, self.path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
