"""A stand-in for the Hugging Face hub on loopback, for the real client libraries to talk to."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import socket
import threading
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest

TOKEN = "hf_dummy"
_REPO = r"(?P<repo>[^/]+/[^/]+)"


class Hub:
    """``repos`` has each one's ``private`` flag, and by revision its files."""

    def __init__(self):
        self.repos, self.broken = {}, False

    def add(self, repo, files, revision="main", *, private=False):
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir() if path.is_file()}
        self.repos.setdefault(repo, {"private": private, "revisions": {}})["revisions"][
            revision
        ] = files

    def files(self, repo, revision="main"):
        known = self.repos[repo]["revisions"]
        return known.get(revision) or {self.commit(repo, name): known[name] for name in known}.get(
            revision, {}
        )

    def commit(self, repo, revision):
        named = revision in self.repos[repo]["revisions"]
        return hashlib.sha1(f"{repo}{revision}".encode()).hexdigest() if named else revision

    def answer(self, method, path, body, url):
        if path == "/api/whoami-v2":
            return {"name": "me", "auth": {"accessToken": {"role": "write"}}}
        if path == "/api/validate-yaml":
            return {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            if repo not in self.repos:
                self.add(
                    repo, {}, private=asked.get("private") or asked.get("visibility") == "private"
                )
            return {"url": f"{url}/{repo}"}
        if found := re.fullmatch(rf"(?:/datasets)?/{_REPO}/resolve/([^/]+)/(.+)", path):
            repo, revision, name = found.groups()
            return self.files(repo, revision)[name], self.commit(repo, revision)
        found = re.fullmatch(rf"/api/\w+/{_REPO}(?:/([\w-]+)/([^/]+)(?:/(.*))?)?", path)
        repo, action, revision, folder = found.groups()
        files, commit = self.files(repo, revision or "main"), self.commit(repo, revision or "main")
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": f["path"]} | plain for f in json.loads(body)["files"]]}
        if action == "commit":
            return self._commit(repo, body, f"{url}/{repo}/commit/{commit}")
        if action in ("tree", "paths-info"):
            return [
                {"type": "file", "path": name, "size": len(content), "oid": commit}
                for name, content in files.items()
                if not folder and (action == "tree" or name.encode() in body)
            ]
        listed = {"siblings": [{"rfilename": name} for name in files]}
        return {"id": repo, "sha": commit, "private": self.repos[repo]["private"]} | listed

    def _commit(self, repo, body, url):
        if self.broken:
            raise PermissionError
        files = self.repos[repo]["revisions"]["main"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return {"commitUrl": url, "commitOid": url[-40:]}


class _Handler(http.server.BaseHTTPRequestHandler):
    def respond(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        body, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        try:
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise PermissionError
            status, content = 200, hub.answer(self.command, path, body, self.server.url)
        except PermissionError:
            status, content = 403, {"error": "forbidden"}
        except (KeyError, AttributeError):
            known = any(f"/{repo}/" in path for repo in hub.repos)
            status, content = 404, {"error": "not found"}
            headers["X-Error-Code"] = "EntryNotFound" if known else "RepoNotFound"
        if isinstance(content, tuple):
            content, headers["X-Repo-Commit"] = content
            headers["ETag"] = hashlib.sha1(content).hexdigest()
        else:
            content = json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *_):
        pass


def loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"The test must stay on this machine, but asked for {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@contextlib.contextmanager
def serving(monkeypatch, cache):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub, server.url = Hub(), f"http://127.0.0.1:{server.server_port}"
    loopback_only(monkeypatch)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    ours = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(cache),
    }
    for name, value in (ours | {"HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    # transformers keeps its client, with the address that was set when it was made.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    theirs = {"HF_ENDPOINT": server.url, "HF_DATASETS_CACHE": cache, "USE_PARQUET_EXPORT": False}
    for name, value in (theirs | {"HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
        monkeypatch.setattr(datasets.config, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.hub
    finally:
        server.shutdown()
        server.server_close()
