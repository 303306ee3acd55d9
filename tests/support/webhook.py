"""A webhook on loopback, which takes what Slack's takes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "T0/B0/s3cret"


@contextmanager
def listening():
    """It answers with each of `statuses`, and then with 200. It does not answer while `answering` is clear."""
    heard = SimpleNamespace(texts=[], statuses=[], answering=threading.Event())
    heard.answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
            heard.texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            heard.answering.wait()
            self.send_response(heard.statuses.pop(0) if heard.statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        heard.address = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        try:
            yield heard
        finally:
            heard.answering.set()
            server.shutdown()
