"""`gs://` through the real gcsfs, against a server on loopback.

The server speaks TLS, since gcsfs leaves out its gRPC calls for a plain HTTP emulator.
"""

import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.caches import cache_of

import tokenmill

SCRIPT = """
import json, multiprocessing, sys, tokenmill
def rows(loader):
    loader.seek(0)
    return [batch["input_ids"].tolist() for batch in loader]
options = {"endpoint_url": sys.argv[1], "token": "anon", "project": "none"}
cache = tokenmill.open_cache("gs://corpus/cache", storage_options=options)
loader = tokenmill.Loader(cache, seq_len=8, global_batch_size=2)
found = [rows(loader)]
for _ in range(2):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    worker = context.Process(target=lambda: sender.send(rows(loader)))
    worker.start()
    sender.close()
    found.append(receiver.recv())
    worker.join()
    assert worker.exitcode == 0
print(json.dumps([*found, rows(loader)]))
"""


class Objects(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        name = unquote(url.path.partition("/o/")[2])
        if not (self.server.folder / name).is_file():
            self.send_error(404)
            return
        data, status = (self.server.folder / name).read_bytes(), 200
        if "alt=media" not in url.query:
            data = json.dumps({"bucket": "corpus", "name": name, "size": len(data)}).encode()
        elif wanted := self.headers["Range"]:
            first, last = wanted.removeprefix("bytes=").split("-")
            data, status = data[int(first) : int(last or len(data)) + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    def finish_request(self, connection, address):
        try:
            super().finish_request(self.tls.wrap_socket(connection, server_side=True), address)
        except OSError as error:  # gRPC, which has its own trusted roots and needs HTTP/2
            self.refused.append(error)


def test_forked_workers_read_a_bucket_that_their_parent_has_read(tmp_path):
    cache = cache_of(tmp_path / "cache", [list(range(n, n + 20)) for n in range(8)], per_shard=3)
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    with Server(("127.0.0.1", 0), Objects) as server:
        server.folder, server.refused = tmp_path, []
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.load_cert_chain(certificate, key)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, f"https://127.0.0.1:{server.server_port}"],
            env=os.environ | {"SSL_CERT_FILE": str(certificate), "NO_GCE_CHECK": "true"},
            capture_output=True,
            text=True,
            timeout=90,
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    local = tokenmill.Loader(cache, seq_len=8, global_batch_size=2)
    assert json.loads(done.stdout) == [[batch["input_ids"].tolist() for batch in local]] * 4
    assert not server.refused
