"""A stand-in for huggingface.co on loopback, with the hub's redirects and headers, and faults on request."""

import hashlib
import json
import sys
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

from support.hub_cache import only
from support.manual import write_script

PAGE = b"<!DOCTYPE html><html><body>Please sign in</body></html>"
ENTRIES_ON_A_PAGE = 3
COMMIT = "a" * 40


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


class Hub(ThreadingHTTPServer):
    """`files` has each path's content. Each request for a file takes the next of `faults[method, name]`, if any."""

    def __init__(self, files, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Request)
        self.files, self.faults, self.requests = files, defaultdict(list), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def offsets(self, name):
        """Where each transfer of the file began."""
        return [request["offset"] for request in self.requests if request["name"] == name and "offset" in request]


class Request(BaseHTTPRequestHandler):
    def answer(self, code, body=b"", sent=None, **headers):
        self.send_response(code)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def redirect(self, content):
        """A large file lies on another host, and a small one behind a relative path."""
        if self.path.endswith((".gz", ".parquet")):
            location = f"http://localhost:{self.server.server_port}/stored{self.path}"
            self.answer(302, location=location, X_Linked_ETag=f'"{hashlib.sha256(content).hexdigest()}"')
        else:
            self.answer(307, location=f"/stored{self.path}", x_linked_etag=f'"{git_hash(content)}"')

    def send_content(self, content, fault, record):
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if self.command == "GET":
            record["offset"] = offset
        if fault == "flip":
            content = content[:-1] + bytes([content[-1] ^ 1])
        headers = {"etag": f'"{"0" * 64}"', "sent": 100 if fault == "drop" else None}
        if offset == 0 or fault == "no ranges":
            self.answer(200, content, **headers)
        elif offset >= len(content):
            self.answer(416, content_range=f"bytes */{len(content)}")
        else:
            self.answer(
                206, content[offset:], content_range=f"bytes {offset}-{len(content) - 1}/{len(content)}", **headers
            )

    def list_tree(self):
        """This answers /api/datasets/OWNER/NAME/tree/REVISION/FOLDER?recursive=true, a page at a time."""
        url = urlsplit(self.path)
        repository, rest = unquote(url.path).removeprefix("/api").split("/tree/")
        revision, _, folder = rest.partition("/")
        top, query = f"{repository}/resolve/{revision}/", parse_qs(url.query)
        files = [PurePosixPath(path.removeprefix(top)) for path in self.server.files if path.startswith(top)]
        kinds = {parent: "directory" for file in files for parent in file.parents} | dict.fromkeys(files, "file")
        above = PurePosixPath(folder)
        entries = [
            {"type": kind, "size": 0, "path": str(path)}
            for path, kind in kinds.items()
            if above in (path.parents if query.get("recursive") == ["true"] else path.parents[:1])
        ]
        start = int(query.get("cursor", [0])[0])
        end, faults = start + ENTRIES_ON_A_PAGE, self.server.faults["GET", "tree"]
        link = {"Link": f'<{self.server.url}{url.path}?recursive=true&cursor={end}>; rel="next"'}
        if faults:
            self.answer(200 if faults.pop(0) == "page" else 503, PAGE)
        elif entries:
            body = json.dumps(entries[start:end], separators=(",", ":"), ensure_ascii=False).encode()
            self.answer(200, body, **(link if end < len(entries) else {}))
        else:
            self.answer(404, PAGE)

    def do_GET(self):
        name, is_stored = self.path.rsplit("/", 1)[1], self.path.startswith("/stored/")
        record = {"name": name, "host": self.headers["Host"].split(":")[0], "token": self.headers["Authorization"]}
        self.server.requests.append(record)
        if self.path.startswith("/api/"):
            self.list_tree()
            return
        content = self.server.files.get(unquote(self.path).removeprefix("/stored"))
        faults = self.server.faults[self.command, name]
        fault = faults.pop(0) if faults and is_stored == (self.command == "GET") else None
        if content is None:
            self.answer(404, PAGE)
        elif fault == "page":
            self.answer(200, PAGE, content_type="text/html")
        elif fault == "limit":
            self.answer(429, PAGE, ratelimit='"resolvers";r=0;t=258')
        elif fault == "retry after":
            self.answer(429, PAGE, retry_after=77)
        elif fault == "busy":
            self.answer(503, PAGE)
        elif is_stored:
            self.send_content(content, fault, record)
        else:
            self.redirect(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class ModelHub(Hub):
    """This hub serves `hf download`. `folders` maps each OWNER/NAME to a folder with the repository's files."""

    def __init__(self, folders):
        super().__init__(folders, ModelRequest)

    def connect(self, checkout):
        """Gives the checkout an `hf` command, and returns the variables under which it asks this server alone."""
        write_script(checkout.folder / "build/bin/hf", f'exec "{sys.executable}" -m huggingface_hub.cli.hf "$@"')
        home = checkout.folder / "hf"
        switches = ("HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET")
        variables = {"HF_ENDPOINT": self.url, "HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        return only(HF_HOME=home) | {"HF_HUB_CACHE": str(home / "hub")} | dict.fromkeys(switches, "1") | variables


class ModelRequest(Request):
    def do_GET(self):
        answers = {}
        for name, folder in self.server.files.items():
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            tree = [{"type": "file", "oid": git_hash(data), "size": len(data), "path": f} for f, data in files.items()]
            answers[f"/api/models/{name}/revision/main"] = json.dumps({"id": name, "sha": COMMIT}).encode()
            answers[f"/api/models/{name}/tree/{COMMIT}"] = json.dumps(tree).encode()
            answers |= {f"/{name}/resolve/{COMMIT}/{file}": data for file, data in files.items()}
        content = answers.get(urlsplit(self.path).path)
        if content is None:
            self.answer(404, PAGE)
        else:
            self.answer(200, content, etag=f'"{git_hash(content)}"', x_repo_commit=COMMIT)

    do_HEAD = do_GET
