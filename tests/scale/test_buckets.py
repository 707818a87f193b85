import json
import multiprocessing
import pickle
import threading
import uuid

import numpy as np
import pytest
from support.caches import cache_of, sentences, snapshot, texts_of, write_jsonl
from support.commands import run, send_from_step_0, start
from support.hub_server import serve_hub
from support.object_stores import KEY, SECRET, STORES, Proxy, client, options, s3_server

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.storage import retries
from tokenmill.storage.locations import open_folder

TEXTS = sentences(9000)
SETTINGS = {"tokenizer": "bytes", "shard_bytes": 600_000, "line_ends": True, "add_bos": True}
pytestmark = pytest.mark.filterwarnings("ignore:Reading .* is slow")


class Store:
    """A bucket, as a client other than tokenmill's sees it."""

    def __init__(self, port):
        self.port, self.client, self.options = port, client(port), options(port)

    def upload(self, folder):
        prefix = uuid.uuid4().hex
        for name, data in files_of(folder).items():
            self.put(f"s3://corpus/{prefix}/{name}", data)
        return f"s3://corpus/{prefix}"

    def put(self, url, data):
        self.client.put_object(Bucket="corpus", Key=url.removeprefix("s3://corpus/"), Body=data)

    def download(self, url):
        prefix = url.removeprefix("s3://corpus/") + "/"
        listed = self.client.list_objects_v2(Bucket="corpus", Prefix=prefix).get("Contents", [])
        objects = {o["Key"]: self.client.get_object(Bucket="corpus", Key=o["Key"]) for o in listed}
        return {key.removeprefix(prefix): found["Body"].read() for key, found in objects.items()}


def files_of(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


def batches(loader):
    return [{key: array.tolist() for key, array in batch.items()} for batch in loader]


@pytest.fixture(scope="module", params=STORES)
def store(request, tmp_path_factory):
    with s3_server(request.param, tmp_path_factory.mktemp("s3")) as port:
        yield Store(port)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    write_jsonl(folder / "data/a.jsonl", TEXTS[:8000])
    write_jsonl(folder / "data/b.jsonl", TEXTS[8000:])
    tokenmill.build(folder / "data", folder / "cache", workers=1, **SETTINGS)
    return folder


@pytest.fixture(scope="module")
def url(store, local):
    return store.upload(local / "cache")


@pytest.mark.parametrize("kind", ["simplecache", "filecache", "blockcache"])
def test_local_copies_are_whole_and_current(store, local, tmp_path, kind):
    url, copies = store.upload(local / "cache"), tmp_path / "copies"
    chained = {"s3": store.options, kind: {"cache_storage": str(copies)}}
    settings = {"seq_len": 64, "global_batch_size": 64, "steps": 4}

    def from_bucket():
        return batches(tokenmill.Loader(f"{kind}::{url}", storage_options=chained, **settings))

    expected = batches(tokenmill.Loader(local / "cache", **settings))
    assert from_bucket() == expected
    written = {path: path.stat().st_mtime_ns for path in copies.iterdir()}
    assert from_bucket() == expected
    assert written and written == {path: path.stat().st_mtime_ns for path in copies.iterdir()}
    for path in written:
        path.write_bytes(path.read_bytes()[:9])
    assert from_bucket() == expected

    other = tokenmill.build(iter(TEXTS[::-1]), tmp_path / "other", workers=1, **SETTINGS)
    for name, data in files_of(tmp_path / "other").items():
        store.put(f"{url}/{name}", data)
    assert from_bucket() == batches(tokenmill.Loader(other, **settings))


def test_bucket_to_bucket_gives_a_local_builds_bytes(store, local):
    source, out = store.upload(local / "data"), "s3://corpus/built"
    remote = {"storage_options": store.options, **SETTINGS}
    tokenmill.build(source, out, workers=2, **remote)
    assert store.download(out) == files_of(local / "cache")
    flags = ("--storage-options", json.dumps(store.options))
    assert "is sound" in run("verify", out, *flags).stdout

    store.put(f"{source}/b.jsonl", b'{"text": "changed"}')
    with pytest.raises(TokenmillError, match=r"b\.jsonl has changed"):
        tokenmill.build(source, out, workers=1, **remote)
    cache = tokenmill.build(source, out, workers=1, overwrite=True, **remote)
    assert (len(cache), cache.decode(cache[-1][1:-1])) == (8001, "changed")
    with pytest.raises(TokenmillError, match="not a tokenmill cache"):
        tokenmill.build(local / "data", source, overwrite=True, workers=1, **remote)


def test_a_web_source_and_a_bucket_each_get_their_own_options(store, tmp_path):
    with serve_hub(tmp_path) as web:
        source = web.put("a.txt", b"from the web")
        settings = {"out": "s3://corpus/from-web", "tokenizer": "bytes", "workers": 1}
        with pytest.raises(TokenmillError, match="by protocol"):
            tokenmill.build(source, storage_options=store.options, **settings)
        both = {"s3": store.options, "https": {"headers": {"Authorization": "Bearer web"}}}
        cache = tokenmill.build(source, storage_options=both, **settings)
    assert texts_of(pickle.loads(pickle.dumps(cache))) == ["from the web"]
    assert web.authorizations == {"Bearer web"}


def test_a_job_array_and_a_rival_share_a_bucket(store, local):
    command = ["build", local / "data", "--out", out := "s3://corpus/array", "--workers", 1]
    command += ["--tokenizer", "bytes", "--shard-bytes", 600_000, "--line-ends", "--add-bos"]
    command += ["--storage-options", json.dumps(store.options), "--shares", 2]
    run(*command, "--share", 0)
    with pytest.raises(TokenmillError, match="unfinished cache"):
        tokenmill.build(["other text"], out, tokenizer="bytes", storage_options=store.options)
    for process in [start(*command, "--share", 1) for _ in range(2)]:
        assert process.wait() == 0, process.communicate()
        process.communicate()
    assert store.download(out) == files_of(local / "cache")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layout": "shifted", "shuffle": tokenmill.BlockShuffle(block_tokens=4096)},
        {"packing": "best_fit"},
        {"packing": tokenmill.SentencePairs(), "objective": tokenmill.MaskedLM()},
    ],
)
def test_batches_are_the_local_ones(store, local, url, tmp_path, settings):
    settings |= {"seq_len": 128, "global_batch_size": 8, "steps": 30, "rank": 1, "world_size": 2}
    remote = tokenmill.Loader(url, storage_options=store.options, index_dir=tmp_path, **settings)
    assert batches(remote) == batches(tokenmill.Loader(local / "cache", **settings))
    assert KEY not in json.dumps(remote.state_dict()) + repr(remote)


def test_documents_and_origins(store, url):
    cache = tokenmill.open_cache(url, storage_options=store.options)
    chosen = [0, 2047, 2048, 2049, 8999]
    assert texts_of(cache[i] for i in chosen) == [TEXTS[i] for i in chosen]
    assert cache.origin(8999) == ("b.jsonl", 1000)


def test_attributes_and_views_work_in_a_bucket(store, local, tmp_path):
    remote, url = {"storage_options": store.options}, store.upload(local / "cache")
    rows = ({"document": n, "score": n % 5} for n in range(len(TEXTS)))
    write_jsonl(tmp_path / "side/a.jsonl", rows)
    tokenmill.annotate(url, store.upload(tmp_path / "side"), **remote)
    mine = {"attributes_dir": f"{url}-mine", **remote}
    tokenmill.annotate(url, {"size": lambda texts: [*map(len, texts)]}, workers=1, **mine)
    view = tokenmill.open_cache(url, **mine).where("score >= 3 AND size > 50")
    kept = [n for n, text in enumerate(TEXTS) if n % 5 >= 3 and len(text) > 50]
    twin = tokenmill.open_cache(local / "cache").select(kept)
    for shuffle in (True, tokenmill.BlockShuffle(block_tokens=4096)):
        settings = {"seq_len": 128, "global_batch_size": 8, "steps": 5, "shuffle": shuffle}
        found = pickle.loads(pickle.dumps(tokenmill.Loader(view, index_dir=tmp_path, **settings)))
        assert batches(found) == batches(tokenmill.Loader(twin, **settings))
    copy = tokenmill.copy_cache(view, f"{url}-copy", workers=1, **remote)
    assert copy.attributes("size")["size"].to_pylist() == [len(TEXTS[n]) for n in kept]


def test_a_union_in_a_bucket_shares_an_attributes_dir_there(store, local, tmp_path):
    url = store.upload(local / "cache")
    mine = {"attributes_dir": f"{url}-mine", "storage_options": store.options}
    new = tokenmill.build(iter(["a", "bc"]), tmp_path / "new", tokenizer="bytes", add_bos=True)
    tokenmill.annotate(url, {"size": [0] * len(TEXTS)}, **mine)
    tokenmill.annotate([url, new], {"size": lambda texts: [*map(len, texts)]}, workers=1, **mine)
    view = tokenmill.open_cache([url, new], **mine).where("size > 0")
    assert view.attributes("size")["size"].to_pylist() == [1, 2]


def test_annotators_share_a_bucket_as_a_job_array(store, local, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.prepare.annotate.shared_pass._LEAST_UNIT", 300_000)
    url, options = store.upload(local / "cache"), {"workers": 1, "storage_options": store.options}
    write_jsonl(tmp_path / "evals/a.jsonl", [max(TEXTS, key=len)])
    sets = store.upload(tmp_path / "evals")
    mine = {"attributes_dir": tmp_path / "local", "workers": 1}
    for make in lambda _: tokenmill.NearDuplicates(), tokenmill.Contamination:
        for share in 0, 1:  # each on a machine of its own
            spill = {"spill_dir": tmp_path / f"spill-{share}", "share": share, "shares": 2}
            tokenmill.annotate(url, make(sets), **spill, **options)
        twin = tokenmill.annotate(local / "cache", make(tmp_path / "evals"), **mine)
    assert (
        tokenmill.open_cache(url, storage_options=store.options).attributes() == twin.attributes()
    )
    assert len(twin.where("contaminated")) > 0
    assert not [name for name in store.download(url) if ".unfinished" in name]


def test_a_run_survives_a_tenth_of_the_requests_failing(store, local):
    settings = {"seq_len": 512, "global_batch_size": 4, "drop_last": False}
    settings["shuffle"] = tokenmill.BlockShuffle(block_tokens=4096, window_blocks=2)
    with Proxy(store.port, every=10) as proxy:
        flaky = options(proxy.port) | {"config_kwargs": {"read_timeout": 1}}
        found = tokenmill.Loader(store.upload(local / "cache"), storage_options=flaky, **settings)
        expected = batches(tokenmill.Loader(local / "cache", **settings))
        assert batches(found) == expected
        # A loop makes too few requests to meet every kind of fault, and single steps make more.
        assert batches(found[step] for step in range(25)) == expected[:25]
    assert len(set(proxy.spoiled)) == 7


def test_retries_are_bounded_and_errors_hold_no_credential(store, url, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    with Proxy(store.port, every=1) as proxy:
        proxy.faults = iter(lambda: 503, None)
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        with pytest.raises(TokenmillError, match="after several attempts") as caught:
            tokenmill.open_cache(url, storage_options=options(proxy.port) | once)
    assert len(proxy.spoiled) >= 3
    assert KEY not in str(caught.value) and SECRET not in str(caught.value)
    with pytest.raises(TokenmillError, match="There is no cache at s3://corpus/nothing"):
        tokenmill.open_cache("s3://corpus/nothing", storage_options=store.options)


@pytest.mark.parametrize("suffix", [".ds", ".ds.index", ".pages"])
@pytest.mark.parametrize("spoil", ["flip", "shorten"])
def test_a_wrong_object_is_an_error(store, local, suffix, spoil):
    url = store.upload(local / "cache")
    loader = tokenmill.Loader(url, storage_options=store.options, seq_len=4096, global_batch_size=8)
    path = min((local / "cache/train").glob(f"*{suffix}"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    store.put(f"{url}/train/{path.name}", data if spoil == "flip" else data[: len(data) // 4])
    with pytest.raises(TokenmillError, match=path.name):
        list(loader)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_remote_loader_in_use_can_be_forked_or_spawned(store, local, url, method):
    settings = {"seq_len": 64, "global_batch_size": 2, "steps": 12}
    loader = tokenmill.Loader(url, storage_options=store.options, **settings)
    running = iter(loader)
    next(running), next(running)
    context = multiprocessing.get_context(method)
    results = context.Queue()
    expected = batches(tokenmill.Loader(local / "cache", **settings))
    (child := context.Process(target=send_from_step_0, args=(loader, results))).start()
    assert batches(results.get(timeout=100)) == expected
    child.join()
    running.close()
    assert not [t for t in threading.enumerate() if t.name.startswith("tokenmill")]


def test_block_shuffle_reads_each_byte_about_once_in_few_requests(store, tmp_path):
    documents = np.random.RandomState(0).randint(0, 50_000, (2000, 2048))
    cache = cache_of(tmp_path, list(documents), per_shard=700)
    settings = {"seq_len": 512, "global_batch_size": 4, "world_size": 4}
    with Proxy(store.port, delay=0.03) as proxy:
        remote = {"storage_options": options(proxy.port), **settings}
        url, shuffle = store.upload(tmp_path), tokenmill.BlockShuffle()
        for rank in range(4):
            for _ in tokenmill.Loader(url, shuffle=shuffle, rank=rank, **remote):
                pass
        assert sum(size for *_, size in proxy.log) < 1.1 * 2 * cache.num_tokens
        assert len(proxy.log) < 60
        remote |= {"global_batch_size": 256, "seq_len": 64}
        with pytest.warns(TokenmillWarning, match="is slow.*BlockShuffle"):
            tokenmill.Loader(url, rank=0, **remote)[0]


@pytest.mark.parametrize("packing", ["concat", tokenmill.BestFit(block_tokens=2**15)])
@pytest.mark.parametrize("share", [1, 0.2])
def test_views_and_local_best_fit_make_few_requests(store, tmp_path, packing, share):
    lengths = np.random.RandomState(0).randint(1, 700, 12_000)
    ids = np.random.RandomState(1).randint(0, 50_000, lengths.sum())
    cache = cache_of(tmp_path, np.split(ids, lengths.cumsum()[:-1]), per_shard=5000)
    settings = {"seq_len": 1024, "global_batch_size": 4, "rank": 1, "world_size": 4}
    settings |= {"packing": packing, "shuffle": tokenmill.BlockShuffle(block_tokens=2**17)}
    with Proxy(store.port) as proxy:
        remote = tokenmill.open_cache(store.upload(tmp_path), storage_options=options(proxy.port))
        found = batches(tokenmill.Loader(remote.sample(share), **settings))
    assert found == batches(tokenmill.Loader(cache.sample(share), **settings))
    sizes = [size for _, path, size in proxy.log if path.endswith(".ds")]
    assert np.mean(sizes) > 2**17 and sum(sizes) < 0.4 * 2 * cache.num_tokens


def test_a_store_that_refuses_conditional_writes(store, local):
    out = f"s3://corpus/{uuid.uuid4().hex}"
    with Proxy(store.port, conditional_writes=False) as proxy:
        through = options(proxy.port)
        tokenmill.build(local / "data", out, workers=1, storage_options=through, **SETTINGS)
        assert proxy.spoiled == [501]
        assert not open_folder(out, through).write("manifest.json", b"other", replace=False)
    assert store.download(out) == files_of(local / "cache")


@pytest.mark.parametrize(("format", "name"), [("megatron", "web_text"), ("parquet", "rows/")])
def test_an_export_to_a_bucket_has_a_local_ones_files(store, tmp_path, format, name):
    cache = tokenmill.build(TEXTS[:500], tmp_path / "cache", tokenizer="bytes", workers=1)
    url, settings = f"s3://corpus/{uuid.uuid4().hex}", {"format": format, "workers": 1}
    if format == "parquet":
        tokenmill.export_tokens(
            cache, f"{url}/{name}", file_tokens=9000, **settings, storage_options=store.options
        )
        with pytest.raises(TokenmillError, match=r"s3://corpus/.* is already there"):
            tokenmill.export_tokens(
                cache, f"{url}/{name}", **settings, storage_options=store.options
            )
    paths = tokenmill.export_tokens(cache, f"{tmp_path}/out/{name}", **settings)
    urls = tokenmill.export_tokens(
        cache, f"{url}/{name}", **settings, overwrite=True, storage_options=store.options
    )
    assert urls == [f"{url}/{path.relative_to(tmp_path / 'out')}" for path in paths]
    assert store.download(url) == files_of(tmp_path / "out")


def test_a_build_from_caches_in_a_bucket_equals_one_on_a_disk(store, local, url, tmp_path):
    settings = {"clean": "lowercase", "where": "record < 300", "workers": 1}
    tokenmill.build(local / "cache", tmp_path / "out", **settings)
    for source in (url, f"{url[:-2]}*"):
        out = f"s3://corpus/{uuid.uuid4().hex}"
        tokenmill.build(source, out, storage_options=store.options, **settings)
        assert store.download(out) == files_of(tmp_path / "out")
