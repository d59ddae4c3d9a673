"""A hub and its CDN on loopback, which misbehave on request and keep a record of what they were asked."""

import hashlib
import json
import re
import secrets
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "a" * 40
SIGNATURE = "signed-secret-"
_REFUSALS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "old": (404, "RevisionNotFound")}


def git_hash(data):
    digest = hashlib.sha1(b"blob %d\0" % len(data))
    digest.update(data)
    return digest.hexdigest()


class Hub:
    """Every repository holds `files`, but one named `gated` or `absent`, and the revision `old`.

    `mishap(kind)` is asked about each request, whose kind is "api", "resolve" or "cdn". It returns None, an HTTP
    status, a status with headers, "cut", "hang", "stall" (half a body, then nothing) or "ignore range".
    """

    def __init__(self, files, mishap):
        self.files, self.mishap = files, mishap
        self.endpoint = self.cdn = ""
        self.delay = 0.0  # before each answer
        self.rate = None  # bytes a second, on each connection
        self.lifetime = 3600  # of a signed address
        self.redirects = lambda name: True  # the real hub sends small files itself
        self.swap = lambda name, size: None  # other contents and an ETag, for a range of that size
        self.signatures = {}  # to when each expires
        self.requests = []  # each one's kind, and its path
        self.ranges = []  # each file's name, and the start and the end of what was sent
        self.authorizations = {"api": set(), "resolve": set(), "cdn": set()}
        self.closing = threading.Event()
        self._hashes = {}

    def hash_of(self, name):
        data = self.files.get(name, b"")
        if self._hashes.get(name, [None])[0] is not data:
            self._hashes[name] = data, git_hash(data)
        return self._hashes[name][1]

    @property
    def sent(self):
        return sum(end - start for _, start, end in self.ranges)

    @property
    def sent_twice(self):
        total, reached = 0, Counter()
        for name, start, end in sorted(self.ranges):
            total += max(min(end, reached[name]) - start, 0)
            reached[name] = max(reached[name], end)
        return total

    @property
    def resolves(self):
        """How many rate-limited requests each file has cost."""
        return Counter(path.partition(f"{COMMIT}/")[2] for kind, path in self.requests if kind == "resolve")

    def forget(self):
        self.requests.clear()
        self.ranges.clear()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        is_broken = self.mishap in ("cut", "stall")
        self.close_connection = is_broken
        if is_broken and not body:
            return
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.send_body(body[: len(body) // 2] if is_broken else body)
        if self.mishap == "stall":
            self.server.hub.closing.wait()

    def send_body(self, body):
        rate, started = self.server.hub.rate, time.monotonic()
        step = (1 << 20 if rate else len(body)) or 1
        for start in range(0, len(body), step):
            if rate:
                time.sleep(max(started + start / rate - time.monotonic(), 0))
            self.wfile.write(body[start : start + step])

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        path = unquote(address.path)
        kind = "cdn" if self.server.is_cdn else "api" if path.startswith("/api/") else "resolve"
        hub.requests.append((kind, path))
        hub.authorizations[kind].add(self.headers["Authorization"])
        hub.closing.wait(hub.delay)
        self.mishap = None
        for word, (status, code) in _REFUSALS.items():
            if word in path.split("/") and (word != "gated" or kind != "api"):
                echo = str(self.headers["Authorization"])
                return self.reply(status, echo.encode(), {"X-Error-Code": code, "X-Error-Message": echo})
        self.mishap = mishap = hub.mishap(kind)
        if mishap == "hang":
            self.close_connection = True
            return hub.closing.wait()
        if isinstance(mishap, int | tuple):
            status, headers = (mishap, {}) if isinstance(mishap, int) else mishap
            return self.reply(status, headers=headers)
        if kind == "api":
            return self.list(path)
        name = path.partition(f"/{COMMIT}/")[2]
        if name not in hub.files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if kind == "resolve" and hub.redirects(name):
            return self.redirect(name)
        if kind == "cdn" and hub.signatures.get(parse_qs(address.query).get("Signature", [""])[0], 0) < time.time():
            return self.reply(403)
        return self.send_file(name)

    def list(self, path):
        hub = self.server.hub
        _, is_tree, folder = path.partition(f"/tree/{COMMIT}")
        if not is_tree:
            return self.reply(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        tree = [
            {"type": "file", "oid": hub.hash_of(name), "path": name, "size": len(data)}
            for name, data in (hub.files | {"../escape": b""}).items()
            if f"/{name}".startswith(f"{folder}/")
        ]
        if not tree:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.reply(200, json.dumps(tree).encode())

    def redirect(self, name):
        hub = self.server.hub
        signature, expires = SIGNATURE + secrets.token_hex(8), int(time.time() + hub.lifetime)
        hub.signatures[signature] = expires
        location = f"{hub.cdn}/{COMMIT}/{quote(name)}?Expires={expires}&Signature={signature}"
        self.reply(302, headers={"Location": location, "X-Linked-Size": len(hub.files[name])})

    def send_file(self, name):
        hub = self.server.hub
        asked = re.findall(r"\d+", self.headers["Range"] or "")
        first, end = (int(asked[0]), int(asked[1]) + 1) if asked else (0, len(hub.files[name]))
        data, etag = hub.swap(name, end - first) or (hub.files[name], hub.hash_of(name))
        if etag is None:  # a proxy's own page
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            return self.wfile.write(data)
        if self.mishap == "ignore range" or not asked:
            return self.reply(200, data)
        body = memoryview(data)[first:end]
        hub.ranges.append((name, first, first + len(body) // (2 if self.mishap in ("cut", "stall") else 1)))
        return self.reply(206, body, {"Content-Range": f"bytes {first}-{end - 1}/{len(data)}", "ETag": f'"{etag}"'})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients are killed, and hang up."""


@contextmanager
def serving(files, mishap=lambda kind: None):
    """A `Hub`, whose `endpoint` is for HF_ENDPOINT. Its CDN is on another port, and so of another origin."""
    hub = Hub(files, mishap)
    with ExitStack() as stack:
        for role in ("endpoint", "cdn"):
            server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
            server.hub, server.is_cdn = hub, role == "cdn"
            setattr(hub, role, f"http://127.0.0.1:{server.server_port}")
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        stack.callback(hub.closing.set)
        yield hub
