"""A stand-in for the Hugging Face Hub on loopback, with private repositories of one commit each."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_of_the_workers"


def entry(path, name):
    return {
        "type": "file",
        "path": name,
        "size": path.stat().st_size,
        "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
    }


@contextmanager
def serving(repositories, seconds_per_mib=0):
    """Serves folders by their names, such as `team/model`, and yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = unquote(urlparse(self.path).path)
            found = re.match(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
            api, name, action, file = found.groups() if found else [None] * 4
            if name not in repositories or self.headers.get("Authorization") != f"Bearer {TOKEN}":
                return self.send(404, code="RepoNotFound")
            files = {each.name: each for each in repositories[name].iterdir()}
            if not api:
                return self.send(200, files[file].read_bytes()) if file in files else self.send(404)
            if action in ("tree", "paths-info"):
                listing = [entry(files[each], each) for each in files]
                return self.send(404) if file else self.send(200, json.dumps(listing).encode())
            siblings = [{"rfilename": each} for each in files]
            return self.send(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())

        do_GET = do_HEAD = do_POST = answer

        def send(self, status, body=b"", code="EntryNotFound"):
            self.send_response(status)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in (headers | ({} if status == 200 else {"X-Error-Code": code})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                for start in range(0, len(body), 1 << 20):
                    time.sleep(seconds_per_mib if start else 0)
                    self.wfile.write(body[start : start + (1 << 20)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
