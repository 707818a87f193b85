import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.caches import sentences, texts_of
from support.commands import run
from support.source_files import save

import tokenmill
from tokenmill import TokenmillError


@pytest.fixture
def site(tmp_path):
    """A plain web server, which lists nothing as a bucket does and ignores ranges."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_a_cache_on_a_web_server_is_read_only(site, tmp_path):
    texts = sentences(400)
    tokenmill.build(texts, tmp_path / "cache", tokenizer="bytes")
    cache = tokenmill.open_cache(f"http://user:hunter22@{site}/cache?signature=s3cret")
    assert texts_of(cache[i] for i in (0, 399)) == [texts[0], texts[399]]
    assert "is sound" in run("verify", f"http://{site}/cache").stdout
    signed = f"http://user:hunter22@{site}/cache?signature=s3cret"
    assert tokenmill.build(signed, tmp_path / "again").fingerprint == cache.fingerprint
    assert "s3cret" not in (tmp_path / "again/lineage.json").read_text()
    with pytest.raises(TokenmillError, match="can only be read"):
        tokenmill.build(texts, f"http://{site}/new", tokenizer="bytes")

    next(tmp_path.glob("cache/train/*.ds")).unlink()
    with pytest.raises(TokenmillError, match="missing") as caught:
        cache[200]
    shown = f"{caught.value} {cache!r}"
    assert "hunter22" not in shown and "s3cret" not in shown


def test_a_web_page_in_place_of_the_file_is_refused(site, tmp_path):
    save(tmp_path / "blob/input.txt/index.html", "<html>A view of the file</html>")
    with pytest.raises(TokenmillError, match="raw file"):
        tokenmill.build(f"http://{site}/blob/input.txt", tmp_path / "cache", tokenizer="bytes")
