"""A stand-in for wandb's server on the loopback, with as much of it as a client needs to resume a run's history."""

import contextlib
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "lmsuite", "entity": {"id": "e", "name": "me"}}


def answer(operation, variables, history):
    run = {"id": "r", "name": variables.get("name"), "project": PROJECT, "historyLineCount": len(history)}
    if operation == "RunResumeStatus":
        run |= {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]", "logLineCount": 0, "eventsLineCount": 0}
        run |= {"summaryMetrics": "{}", "config": "{}", "wandbConfig": '{"t": 1}'}
        return {"model": PROJECT | {"bucket": run if history else None}}
    return {
        "Viewer": {"viewer": {"id": "u", "entity": "me", "flags": '{"code_saving_enabled": true}'}},
        "UpsertBucket": {"upsertBucket": {"bucket": run}},
        "CreateRunFiles": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}},
    }.get(operation, {})


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        status, reply, server = 200, {}, self.server
        if "query" in request:
            operation, variables = re.search(r"(?:query|mutation) (\w+)", request["query"])[1], request.get("variables")
            server.files.update((variables or {}).get("files", []))
            reply = {"data": answer(operation, variables or {}, server.history)}
        elif server.refuses_steps:
            status = 403
        elif chunk := request.get("files", {}).get("wandb-history.jsonl"):
            server.history[chunk["offset"] :] = chunk["content"]
        text = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)


@contextlib.contextmanager
def wandb_server():
    """It holds one run. `history` has its rows as JSON texts, and `files` the names that the client offered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.files, server.refuses_steps = [], set(), False
        server.environment = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        server.environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
