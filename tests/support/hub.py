"""A stand-in for the Hub on this machine, serving each `root/owner/name` as a data set."""

import hashlib
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serve_hub(root):
    """Yields the environment for a client, and the names of the files that were read."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            found = re.fullmatch(r"(/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
            if not found or not (root / found[2]).is_dir():
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            folder, action, name = root / found[2], found[3], found[4]
            files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
            sizes = sorted((name, file.stat().st_size) for name, file in files.items())
            headers = {"X-Repo-Commit": hashlib.sha1(repr(sizes).encode()).hexdigest()}
            if action in (None, "revision"):
                siblings = [{"rfilename": name} for name in files]
                info = {"id": found[2], "sha": headers["X-Repo-Commit"], "siblings": siblings}
                return self.answer(200, json.dumps(info).encode(), headers)
            if action == "tree" and (folder / name).is_dir():
                is_deep = "recursive=true" in self.path.lower()
                below = sorted((folder / name).glob("**/*" if is_deep else "*"))
                return self.answer(200, json.dumps([entry(folder, f) for f in below]).encode(), {})
            if action == "paths-info":
                asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
                named = [entry(folder, f) for f in folder.rglob("*") if f.name in asked]
                return self.answer(200, json.dumps(named).encode(), {})
            if action != "resolve" or name not in files:
                return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            data = files[name].read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
            if self.command == "GET":
                downloads.append(name)
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.answer(206, data[int(part[1]) : int(part[2]) + 1], headers)
            return self.answer(200, data, headers)

        do_HEAD = do_POST = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": root.parent / "hf-home",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        try:
            yield environment, downloads
        finally:
            server.shutdown()


def entry(folder, file):
    kind = "directory" if file.is_dir() else "file"
    name = str(file.relative_to(folder))
    return {"type": kind, "path": name, "size": file.stat().st_size, "oid": "0" * 40}


def stay_on_this_machine():
    """For the client's process, before it imports the Hub's libraries."""

    def refuse_other_hosts(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise SystemExit(f"The test would have reached {arguments[0]}.")

    assert "huggingface_hub.constants" not in sys.modules, "it has read its endpoint already"
    sys.addaudithook(refuse_other_hosts)
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # which is another host's service
