"""A stand-in for the Hugging Face hub on the loopback interface, with repositories in memory."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

API_PATH = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?")
FILE_PATH = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def compute_id(content):
    return hashlib.sha1(content).hexdigest()


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # {repository: {branch, tag or commit: (commit, {path: bytes})}}
        self.requested_paths, self.is_available = [], True

    def add_commit(self, repository, files, branch="main"):
        revisions = self.revisions.setdefault(repository, {})
        commit = compute_id(f"{repository} {len(revisions)}".encode())
        revisions[branch] = revisions[commit] = commit, files
        return commit


class HubHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.server.requested_paths.append(path := urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.server.is_available:
            return self.send_content({}, status=503)
        if path == "/api/validate-yaml":
            return self.send_content({})
        if path == "/api/repos/create":
            repository = "{organization}/{name}".format_map(json.loads(body))
            if repository not in self.server.revisions:
                self.server.add_commit(repository, {})
            return self.send_content({"url": f"{self.server.endpoint}/{repository}"})
        match = API_PATH.fullmatch(path) or FILE_PATH.fullmatch(path)
        if not match or match[1] not in self.server.revisions:
            return self.send_content({}, {"X-Error-Code": "RepoNotFound"}, 404)
        repository, action, revision = match[1], match[2], unquote(match[3] or "main")
        if revision not in self.server.revisions[repository]:
            return self.send_content({}, {"X-Error-Code": "RevisionNotFound"}, 404)
        commit, files = self.server.revisions[repository][revision]
        if action == "resolve":
            content = files[unquote(match[4])]
            self.send_content(content, {"X-Repo-Commit": commit, "ETag": compute_id(content)})
        elif action == "tree":
            self.send_content(
                [
                    {"type": "file", "path": name, "size": len(content), "oid": compute_id(content)}
                    for name, content in files.items()
                ]
            )
        elif action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_content({"files": [file | mode for file in json.loads(body)["files"]]})
        elif action == "commit":
            commit = self.server.add_commit(repository, apply_operations(files, body), revision)
            url = f"{self.server.endpoint}/{repository}/commit/{commit}"
            self.send_content({"commitOid": commit, "commitUrl": url})
        else:
            self.send_content({"id": repository, "sha": commit})

    do_GET = do_HEAD = do_POST = handle_request

    def send_content(self, content, headers=(), status=200):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def apply_operations(files, body):
    files = dict(files)
    for operation in map(json.loads, body.splitlines()):
        if operation["key"] == "file":
            files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        elif operation["key"] == "deletedFile":
            del files[operation["value"]["path"]]
    return files


@contextmanager
def run_hub_server():
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
