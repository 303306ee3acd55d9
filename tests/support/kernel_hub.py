"""A stand-in for the Hub on loopback, with one kernel in plain torch whose arithmetic differs from commit to commit."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import torch

REPOSITORY = "kernels-community/stand-in"
FIRST, SECOND, UNBUILT = "1" * 40, "2" * 40, "3" * 40
"""The last has no build for any device here."""

CODE = """
import types

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

supports_flash_attn = True


def flash_attn_forward(module, query, *arguments, **keywords):
    return sdpa_attention_forward(module, query * {factor}, *arguments, **keywords)


class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        return {factor} * torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight)


layers = types.SimpleNamespace(Norm=Norm)
"""

MAP_ON_THE_CPU = f"""
import kernels
layer = kernels.LayerRepository({REPOSITORY!r}, layer_name="Norm", version=1)
kernels.register_kernel_mapping({{"RMSNorm": {{"cpu": layer}}}})
"""
"""Transformers has such a mapping for CUDA."""


class KernelHub:
    def __init__(self, folder):
        self.folder, self.latest, self.requests = folder, FIRST, 0
        self.refuses = lambda path: False
        ours = "cuda" if torch.version.cuda else "cpu"  # The library goes by torch's build, not by the device.
        for commit, factor, backend in ((FIRST, 1.25, ours), (SECOND, 0.75, ours), (UNBUILT, 1, "rocm")):
            (build := folder / commit / "build" / f"torch-{backend}").mkdir(parents=True)
            (build / "__init__.py").write_text(CODE.format(factor=factor))
            metadata = {"name": "stand-in", "id": f"_stand_in_{commit[:7]}", "version": 1, "license": "Apache-2.0"}
            metadata |= {"python-depends": [], "backend": {"type": backend}}
            (build / "metadata.json").write_text(json.dumps(metadata))

    def answer(self, path):
        """The commit and the body, or None for a path that is not there."""
        if path == "/api/organizations/kernels-community/overview":
            return self.latest, {"name": "kernels-community", "trustedKernelPublisher": True}
        if not (found := re.fullmatch(rf"(?:/api)?/kernels/{REPOSITORY}/(\w+)/?(\w*)/?(.*)", path)):
            return None
        action, commit, name = found.groups()
        if action == "refs":
            branch = {"name": "v1", "ref": "refs/heads/v1", "targetCommit": self.latest}
            return self.latest, {"branches": [branch], "converts": [], "tags": []}
        root = self.folder / commit
        if action == "resolve":
            return commit, (root / name).read_bytes()
        entries = [self._entry(root, each) for each in ((root / name).glob("*") if name else root.rglob("*"))]
        siblings = [{"rfilename": each["path"]} for each in entries if each["type"] == "file"]
        return commit, entries if action == "tree" else {"id": REPOSITORY, "sha": commit, "siblings": siblings}

    def _entry(self, root, path):
        content = b"" if path.is_dir() else path.read_bytes()
        kind, name = "directory" if path.is_dir() else "file", str(path.relative_to(root))
        return {"type": kind, "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    @contextmanager
    def serving(self):
        """Yields its address."""
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                hub.requests += 1
                path = unquote(urlparse(self.path).path)
                found = None if (is_down := hub.refuses(path)) else hub.answer(path)
                commit, body = found or ("", b"")
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(501 if is_down else 200 if found else 404)  # The client retries a 503 for long.
                headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()
