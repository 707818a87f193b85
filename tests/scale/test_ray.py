import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from support.caches import sentences, snapshot, texts_of, write_jsonl
from support.commands import receipts, run, start, wait_until
from support.object_stores import options, s3_server
from support.ray_cluster import confined, kill_tree, two_nodes

import tokenmill

pytestmark = pytest.mark.alone


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", sentences(6000))


def test_a_node_is_killed_part_way(source, tmp_path):
    out, env = tmp_path / "out", confined(tmp_path / "home")
    with two_nodes(tmp_path / "home") as (address, node):
        flags = ("--tokenizer", "bytes", "--executor", "ray", "--ray-address", address)
        build = start("build", source, "--out", out, "--shard-bytes", 4000, *flags, env=env)

        def node_is_working():
            with suppress(psutil.NoSuchProcess):
                titles = (" ".join(worker.cmdline()) for worker in node.children(recursive=True))
                return any("_run_task" in title for title in titles) and receipts(out)

        wait_until(node_is_working, build)
        kill_tree(node)
        assert not (out / "manifest.json").exists()
        _, errors = build.communicate()
        assert build.returncode == 0, errors
        assert "tokens/s" in errors

        (bad := tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": 3}')
        failed = run("build", bad, "--out", tmp_path / "bad", *flags, env=env, ok=False)
        assert "bad.jsonl, line 2" in failed.stderr
    tokenmill.build(source, tmp_path / "local", tokenizer="bytes", shard_bytes=4000, workers=1)
    assert snapshot(out) == snapshot(tmp_path / "local")


def test_a_cluster_of_its_own_runs_the_users_function(source, tmp_path):
    script = f"""
import tokenmill

shout = tokenmill.CleaningFunction(lambda record: record["text"].upper(), name="shout", version=1)
tokenmill.build(
    {str(source)!r}, "out", tokenizer="bytes", clean=[shout], shard_bytes=200_000,
    executor="ray", workers=2,
)
"""
    env = confined(tmp_path / "home")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    expected = [text.upper() for text in sentences(6000)]
    assert texts_of(tokenmill.open_cache(tmp_path / "out")) == expected


@pytest.fixture
def proxy():
    """A proxy on loopback that forwards nothing: its URL, and the URLs that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_PUT = do_POST = do_CONNECT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_cluster_of_its_own_asks_no_metadata_address_even_beside_tpus(source, tmp_path, proxy):
    url, asked = proxy
    script = f"""
import requests

# Ray asks through requests, so it must not start unless those go to the proxy. This sends nothing.
for host in "169.254.169.254", "metadata.google.internal":
    assert requests.utils.get_environ_proxies("http://" + host)["http"] == {url!r}

from ray._private.accelerators.tpu import TPUAcceleratorManager
import tokenmill

TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 4)
tokenmill.build({str(source)!r}, "out", tokenizer="bytes", executor="ray", workers=1)
"""
    env = confined(tmp_path / "home") | {"http_proxy": url, "https_proxy": url}
    (tmp_path / "home/ray_bootstrap_config.yaml").unlink()
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert asked == []


def test_near_duplicates_on_ray(tmp_path):
    texts = sentences(12_000)
    source = write_jsonl(tmp_path / "a.jsonl", texts * 7)  # enough keys for two runs
    for name in "ray", "local":
        tokenmill.build(source, tmp_path / name, tokenizer="bytes", workers=1)
    flags, env = ("--executor", "ray", "--workers", 2), confined(tmp_path / "home")
    assert (
        "Matching" in run("annotate", tmp_path / "ray", "near-duplicates", *flags, env=env).stderr
    )
    local = tokenmill.annotate(tmp_path / "local", tokenmill.NearDuplicates(), workers=1)
    assert tokenmill.open_cache(tmp_path / "ray").attributes() == local.attributes()
    assert len(local.where("NOT duplicate")) <= len(texts)


def test_annotators_and_search_give_what_they_do_here(source, tmp_path):
    script = f"""
import tokenmill

here, there = (tokenmill.build({str(source)!r}, out, tokenizer="bytes") for out in "ab")
# So many items that their index goes through the object store.
items = [" ".join(f"w{{n + k}}" for k in range(14)) for n in range(0, 140_000, 14)]
items.append(" ".join(here.decode(here[5][:-1]).split()[:3]))
annotators = [tokenmill.Quality(), tokenmill.Contamination(items, min_words=3)]
tokenmill.annotate(here, annotators)
tokenmill.annotate(there, annotators, executor="ray", workers=2)
assert len(there.where("contaminated"))
assert here.attributes() == there.attributes()
view = here.where("gopher_repetition")
hits = tokenmill.search(view, "mill mill", executor="ray", workers=2)
assert hits == tokenmill.search(view, "mill mill") != []
"""
    env = confined(tmp_path / "home")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)


def test_a_copy_to_a_bucket_needs_no_folder_to_spill_to(source, tmp_path):
    tokenmill.build(source, tmp_path / "cache", tokenizer="bytes", workers=1)
    with s3_server("moto", tmp_path) as port:
        script = f"""
import tokenmill

tokenmill.copy_cache(
    tokenmill.open_cache("cache"), "s3://corpus/copy", storage_options={options(port)!r},
    shard_tokens=50_000, executor="ray", workers=2,
)
"""
        env = confined(tmp_path / "home")
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
        copy = tokenmill.open_cache("s3://corpus/copy", storage_options=options(port))
        assert texts_of(copy) == sentences(6000)
