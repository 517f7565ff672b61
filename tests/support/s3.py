"""A real S3 server, SeaweedFS, on 127.0.0.1, and a relay before it that can misbehave."""

import http.client
import io
import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from deploy.local_kafka import free_ports
from tests.support.viewers import conda_program
from tests.support.workspace import wait_until

KEY, SECRET = "writer", "s3cr3t-of-the-writer"
READER = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "s3cr3t-of-the-reader"}

_IDENTITIES = [
    (KEY, SECRET, ["Admin", "Read", "Write", "List"]),
    (*READER.values(), ["Read", "List"]),
]


def variables(endpoint):
    """With all of these, no client looks for a cloud's metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Seaweed:
    def __init__(self, s3_port, filer_port):
        self.port, self._filer = s3_port, f"http://127.0.0.1:{filer_port}"
        self.endpoint = f"http://127.0.0.1:{s3_port}"

    def make_bucket(self, name):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        made = urllib.request.Request(f"{self._filer}/buckets/{name}/", method="POST")
        direct.open(made, timeout=30).close()

    def is_up(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False


@contextmanager
def seaweed(folder):
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for key, secret, actions in _IDENTITIES
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ["master", "volume", "filer", "s3"]
    names = [f"{part}.port{end}" for part in parts for end in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(conda_program("weed", "seaweedfs"), "-logtostderr", "server", "-s3", f"-dir={folder}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-s3.config=s3.json", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *("-master.volumeSizeLimitMB=1000", "-volume.max=100", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        server = Seaweed(ports["s3.port"], ports["filer.port"])
        wait_until(lambda: server.is_up() or process.poll() is not None, 120)
        assert process.poll() is None, (folder / "log").read_text()
        yield server
    finally:
        process.kill()
        process.wait()


class _Pass(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _pass_on(self):
        relay = self.server
        sizes = relay.paced(int(self.headers.get("Content-Length", 0)))
        body = b"".join(map(self.rfile.read, sizes))
        request = f"{self.command} {self.path}"
        relay.headers.append(str(self.headers))
        if refusal := relay.on_request(request):
            self.send_error(refusal)
            return
        if relay.is_down:
            self.close_connection = True
            return
        upstream = http.client.HTTPConnection("127.0.0.1", relay.upstream_port, timeout=60)
        upstream.request(self.command, self.path, body, dict(self.headers))
        answer = upstream.getresponse()
        content, status = answer.read(), relay.status_for(request, answer.status)
        upstream.close()
        content = content if status == answer.status else b""
        relay.requests.append((request, len(content)))
        self.send_response_only(status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                self.send_header(name, value)
        if status != answer.status:
            self.send_header("ETag", '"0"')
        size = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        self.send_header("Content-Length", size)
        self.end_headers()
        unsent = io.BytesIO(content)
        for size in relay.paced(len(content)):
            self.wfile.write(unsent.read(size))

    def log_message(self, *_):
        pass

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on


class Relay(ThreadingHTTPServer):
    """Notes each request with the bytes of its answer. `status_for` can change what is answered.

    If `on_request` returns a status, that is the answer, and the request is not passed on.
    """

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Pass)
        self.upstream_port, self.requests, self.is_down = upstream_port, [], False
        self.status_for = lambda request, status: status
        self.on_request = lambda request: None
        self.headers, self.bytes_per_second = [], None
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def paced(self, size):
        """The sizes of a body's pieces, each given when a slow link would have carried it."""
        piece = self.bytes_per_second // 20 if self.bytes_per_second else max(size, 1)
        for start in range(0, size, piece):
            if self.bytes_per_second and start:
                time.sleep(1 / 20)
            yield min(piece, size - start)

    def handle_error(self, request, client_address):
        pass  # a client that was killed
