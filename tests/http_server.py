"""A web server on loopback that answers ranges, notes each request, and fails on demand."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    name: str
    size: int
    port: int  # tells the connections apart
    time: float


class Server(ThreadingHTTPServer):
    """`fault` sees each request, and may return a status, a status with headers, or one of these:

    drop       the connection closes with no reply      stall      no reply, and it stays open
    cut        it closes in the middle of the body      hang       half of the body, and it stays open
    short      a whole reply with half of the bytes     empty      a whole reply with none
    flip       the bytes in reverse                     no ranges  the whole file
    page       status 200 and a proxy's error page      trickle    a byte now and then
    """

    request_queue_size = 128

    def __init__(self, folder: Path, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.fault = lambda request: None
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        pass  # clients hang up


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def content(self, name):
        path = self.server.folder / name
        return path.read_bytes() if path.is_file() else None

    def do_GET(self):
        name, fault = unquote(urlsplit(self.path).path).lstrip("/"), self.server.fault(self)
        status, body = (404, b"") if (found := self.content(name)) is None else (200, found)
        headers = {"X-Error-Code": "EntryNotFound"} if status == 404 else {}  # the hub's way to say it
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if status == 200 and span and fault != "no ranges":
            body = body[int(span[1]) : int(span[2]) + 1]
            status = 206 if body else 416
        if isinstance(fault, int | tuple):
            (status, headers), body, fault = fault if isinstance(fault, tuple) else (fault, {}), b"", None
        if fault == "page":
            status, body = 200, b"<html>Back soon</html>" * 500
        half = body[: len(body) // 2]
        body = {"short": half, "empty": b"", "flip": body[::-1]}.get(fault, body)
        size = len(body) * (self.command == "GET")
        self.server.requests.append(Request(name, size, self.client_address[1], time.time()))
        self.close_connection = fault in ("drop", "cut", "stall", "hang", "trickle")
        if fault not in ("drop", "stall"):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.send_body(half if fault in ("cut", "hang") else body, slowly=fault == "trickle")
        if fault in ("stall", "hang"):
            self.server.closing.wait()

    def send_body(self, body, slowly):
        while slowly and body and not self.server.closing.wait(0.05):
            self.wfile.write(body[:1])
            body = body[1:]
        self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(Files):
    """What `HfFileSystem` asks of the Hugging Face hub, for the data set `lab/speech`."""

    def content(self, name):
        if file := re.fullmatch("datasets/lab/speech/resolve/main/(.+)", name):
            return super().content(file[1])
        if tree := re.fullmatch("api/datasets/lab/speech/tree/main/?(.*)", name):
            if not (folder := self.server.folder / tree[1]).is_dir():
                return None
            return json.dumps([self.entry(path) for path in sorted(folder.iterdir())]).encode()
        return b'{"id": "lab/speech"}' if name.startswith("api/datasets/lab/speech") else None

    def entry(self, path):
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(self.server.folder))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0" * 40}


@contextmanager
def serving(folder: Path, handler=Files):
    with Server(folder, handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
