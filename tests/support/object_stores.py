"""S3 servers on loopback, and a proxy that delays, counts and spoils requests."""

import http.client
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.commands import wait_until

KEY, SECRET = "dummy-key-4711", "dummy-secret-0815"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def options(port):
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


def client(port):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)


def _moto(port, folder):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


def _seaweedfs(port, folder):
    if not (weed := shutil.which("weed")):
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("SeaweedFS's `weed` is not on the PATH")
    identity = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [{"name": "tests", **identity}]}))
    names = [
        f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    return [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3", f"-s3.port={port}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-master.raftHashicorp"),
        *(f"-{name}={free_port()}" for name in [*names, "s3.port.grpc"]),
    ]


STORES = {"moto": _moto, "seaweedfs": _seaweedfs}


@contextmanager
def s3_server(name, folder):
    """Yield the port of a server that has a bucket named `corpus`."""
    port = free_port()

    def ready():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return time.sleep(0.1)

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(STORES[name](port, folder), stdout=log, stderr=log, cwd=folder)
    try:
        wait_until(ready, server)
        client(port).create_bucket(Bucket="corpus")
        yield port
    finally:
        server.kill()
        server.wait()


class Proxy(ThreadingHTTPServer):
    """Passes requests on to a port. Every `every`-th one meets the next of the faults."""

    request_queue_size = 128

    def __init__(self, upstream, *, every=0, delay=0.0, conditional_writes=True):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream, self.every, self.delay = upstream, every, delay
        self.conditional_writes = conditional_writes
        self.faults = itertools.cycle([503, "cut", 429, "drop", "trim", 500, "stall"])
        self.numbers, self.log, self.spoiled = itertools.count(1), [], []
        self.port = self.server_address[1]
        self.screen = lambda headers: None  # may give a status, headers and body to answer with

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on a stalled request."""


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := proxy.screen(self.headers):
            return self.answer(*answer)
        fault = None
        if proxy.every and next(proxy.numbers) % proxy.every == 0:
            proxy.spoiled.append(fault := next(proxy.faults))
        time.sleep(1.5 if fault == "stall" else proxy.delay)
        if isinstance(fault, int):
            return self.answer(fault, [], b"")
        if "If-None-Match" in self.headers and not proxy.conditional_writes:
            proxy.spoiled.append(501)
            return self.answer(501, [], b"<Error><Code>NotImplemented</Code></Error>")
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        data, headers = response.read(), response.getheaders()
        upstream.close()
        proxy.log.append((self.command, self.path, len(data)))
        self.close_connection = fault in ("cut", "drop", "stall")
        if fault == "trim" and response.status == 206:  # short, and says so
            data = data[: len(data) // 2]
        if fault not in ("drop", "stall"):
            self.answer(response.status, headers, data, cut=fault == "cut")
        return None

    def answer(self, status, headers, data, cut=False):
        self.send_response_only(status)
        ours = {"connection", "transfer-encoding"}
        if self.command != "HEAD" or not headers:
            ours.add("content-length")
            self.send_header("Content-Length", str(len(data)))
        for name, value in headers:
            if name.lower() not in ours:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if cut else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
