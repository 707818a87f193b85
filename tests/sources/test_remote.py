"""Hub datasets and URLs, through the real clients, against servers on loopback."""

import itertools
import os
import subprocess
import sys
import time
import traceback

import pytest
from support.caches import sentences, snapshot, texts_of
from support.hub_server import card, serve_hub
from support.source_files import EVERY_FORMAT, encoded, parquet, save

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import cut_into_units
from tokenmill.storage import remote, retries

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")

C4 = "hf://datasets/allenai/c4"
TEXTS = sentences(40)
TRAIN = [f"en train {n}" for n in range(7)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.001,) * 6)


@pytest.fixture
def server(tmp_path):
    with serve_hub(tmp_path) as hub:
        yield hub


def c4_files(train=TRAIN):
    configs = {
        name: {split: f"{name}/c4-{split}.*.json.gz" for split in ("train", "validation")}
        for name in ("en", "de")
    }
    texts = {f"en/c4-train.{n:05}-of-01024": text for n, text in enumerate(train)}
    texts |= {f"{name}.00000-of-00008": name for name in ("en/c4-validation", "de/c4-validation")}
    texts["de/c4-train.00000-of-00001"] = "de train"
    files = {f"{name}.json.gz": encoded("jsonl.gz", [text]) for name, text in texts.items()}
    return files | {"README.md": card(configs)}


def test_each_split_of_a_config_becomes_a_split_of_the_cache(server, build):
    server.commit("allenai/c4", c4_files())
    assert build.splits(C4, config="en") == {"train": TRAIN, "validation": ["en/c4-validation"]}
    assert any("cursor" in path for _, path, _ in server.requests)
    assert not server.sent("/de/")
    cache = build(C4, config="de", split="train")
    assert texts_of(cache) == ["de train"]
    assert cache.origin(0).file == "de/c4-train.00000-of-00001.json.gz"
    assert build.texts(f"{C4}/en/c4-train.0000[12]-*") == TRAIN[1:3]


def test_a_config_and_a_split_cannot_be_confused(server, build):
    server.commit("allenai/c4", c4_files())
    overview = "Configs: en, de. Splits: train, validation."
    for options, answer in [
        ({"config": "train"}, "'train' is a split"),
        ({"config": "fr"}, "no config 'fr'"),
        ({"config": "en", "split": "de"}, "'de' is a config"),
        ({"split": "en"}, "'en' is a config"),
        ({}, "several configs"),
    ]:
        message = build.error(C4, **options)
        assert answer in message and overview in message
    assert "train, validation" in build.error(C4, config="en", split="test")
    assert "no dataset allenai/c5" in build.error("hf://datasets/allenai/c5")
    assert "no revision 'v9'" in build.error(C4, revision="v9")
    assert "OWNER/NAME" in build.error("hf://datasets/c4")


def test_the_revision_is_pinned_to_a_commit(server, build):
    old = server.commit("allenai/c4", c4_files(["old"]))
    options = ReadOptions(config="en", split="train")
    listing = list_sources(C4, options)
    new = server.commit("allenai/c4", c4_files(["new"]))
    [unit] = cut_into_units(listing.files, 2**20, options)
    assert [block.records().values for block in unit.blocks(options)] == [["old"]]
    assert build.texts(C4, config="en") == ["new"]
    assert new in str(build.manifest)
    assert build.texts(C4, config="en", revision=old) == ["old"]
    assert build.texts(f"{C4}@{old}", config="en") == ["old"]


def test_a_dataset_with_no_card_or_in_a_format_that_datasets_lacks(server, build):
    for suffix in ("parquet", "tfrecord"):
        names = {split: f"data/{split}-00000-of-00001.{suffix}" for split in ("train", "test")}
        server.commit(f"me/{suffix}", {n: encoded(suffix, [s]) for s, n in names.items()})
        assert build.splits(f"hf://datasets/me/{suffix}") == {"train": ["train"], "test": ["test"]}
        assert "'train' is a split" in build.error(f"hf://datasets/me/{suffix}", config="train")


def test_a_gated_dataset_takes_the_users_token_and_never_stores_it(server, build, monkeypatch):
    server.commit("allenai/c4", c4_files())
    server.tokens["allenai/c4"] = "hf_letmein"
    assert "HF_TOKEN" in build.error(C4, config="en")
    assert build.texts(C4, config="en", storage_options={"token": "hf_letmein"}) == TRAIN
    assert "letmein" not in str(snapshot(build.out))
    monkeypatch.setenv("HF_TOKEN", "hf_letmein")
    assert build.texts(C4, config="en") == TRAIN


def test_the_hub_is_never_sent_another_services_token(server, build):
    server.commit("allenai/c4", c4_files())
    for options in ({"key": "k", "secret": "s", "token": "session"}, {"gs": {"token": "ya29"}}):
        assert build.texts(C4, config="en", storage_options=options) == TRAIN
    assert server.authorizations == {None}
    assert remote.options_for("s3://corpus", {"key": "k", "token": "hf_letmein"}) == {"key": "k"}
    server.tokens["allenai/c4"] = "letmein"
    assert build.texts(C4, config="en", storage_options={"hf": {"token": "letmein"}}) == TRAIN
    mirror = {"endpoint": server.url.replace("127.0.0.1", "localhost"), "token": "hf_mirror"}
    server.tokens.clear()
    assert "HF_ENDPOINT" in build.error(C4, config="en", storage_options=mirror)


def test_the_hub_may_throttle_and_drop_connections(server, build):
    server.commit("allenai/c4", c4_files())
    server.fail("/api/datasets/allenai/c4[?]", 429, "drop")
    server.fail("/tree/.*cursor", 429, "drop")
    server.fail("/resolve/.*00003", 429, "cut", "short")
    server.fail("/resolve/.*00004", "drop", 503)
    assert build.texts(C4, config="en", split="train") == TRAIN
    assert not server.faults


@pytest.mark.parametrize("calls", range(8))
def test_the_hubs_rate_limit_is_waited_out(server, build, monkeypatch, calls):
    def wait(seconds):
        if 280 < seconds < 300:
            waits.append(seconds)
            server.quota = itertools.count()
        sleep(0.001)

    server.commit("allenai/c4", c4_files())
    server.quota, waits, sleep = iter(range(calls)), [], time.sleep
    server.fail("/resolve/.*00003", "limit")
    monkeypatch.setattr(time, "sleep", wait)
    with pytest.warns(TokenmillWarning, match="Waiting 281 seconds"):
        assert build.texts(C4, config="en", split="train") == TRAIN
    assert waits


def test_reading_a_listed_dataset_calls_no_api(server, build):
    server.commit("allenai/c4", c4_files())
    options = ReadOptions(config="en", split="train")
    units = cut_into_units(list_sources(C4, options).files, 2**20, options)
    remote.filesystem(C4)[0].invalidate_cache()  # a worker starts with nothing
    server.requests.clear()
    assert sum(block.count for unit in units for block in unit.blocks(options)) == len(TRAIN)
    assert [path for _, path, _ in server.requests if "/resolve/" not in path] == []


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_the_ranges_of_a_file_are_fetched_about_once(server, name):
    texts = [os.urandom(5000).hex() for _ in range(2400)]
    rows = [{"text": text, "id": n} for n, text in enumerate(texts)]
    data = parquet(rows, row_group_size=100) if name == "a.parquet" else encoded("jsonl", texts)
    server.commit("me/large", {name: data})
    options = ReadOptions()
    files = list_sources(f"hf://datasets/me/large/{name}", options).files
    units = cut_into_units(files, 7 * 2**20, options)
    assert sum(block.count for unit in units for block in unit.blocks(options)) == len(texts)
    assert len(units) > 2
    assert len(data) <= server.sent(f"resolve.*{name}") < 1.05 * len(data)


def test_only_the_needed_part_of_a_dataset_is_fetched(server, build):
    rows = [{"text": text, "image": os.urandom(100_000)} for text in TEXTS]
    data = parquet(rows, row_group_size=20)
    server.commit("me/wide", {"a.parquet": data})
    assert build.texts("hf://datasets/me/wide") == TEXTS
    assert server.sent("a.parquet") < len(data) / 8


def test_the_command_reads_a_hub_dataset_with_several_workers(server, tmp_path):
    server.commit("allenai/c4", c4_files())
    command = f"build {C4} --config en --split train --tokenizer bytes --workers 2 --shard-bytes 99"
    out = tmp_path / "cache"
    subprocess.run([sys.executable, "-m", "tokenmill", *command.split(), "--out", out], check=True)
    assert texts_of(tokenmill.open_cache(out)) == TRAIN


@pytest.mark.parametrize("suffix", EVERY_FORMAT)
def test_a_url_gives_the_same_cache_as_the_file(server, build, tmp_path, suffix):
    path = save(tmp_path / f"my data.{suffix}", TEXTS)
    build(path, shard_bytes=2000)
    local = snapshot(build.out)
    url = server.put(path.name, path.read_bytes()).replace(" ", "%20")
    server.fail("data", 429, 503, "drop", "cut", "short")
    build(f"{url}?signature=a%2Fb", shard_bytes=2000)
    assert snapshot(build.out) == local
    assert not server.faults
    assert all(path.endswith("?signature=a%2Fb") for _, path, _ in server.requests)


def test_a_forked_child_reads_what_its_parent_has_opened(server):
    """fsspec before 2025.3.2 leaves the child with an event loop that no thread runs."""
    program = """if True:
        import os, signal, sys
        from tokenmill.storage import remote
        size = remote.describe(sys.argv[1])["size"]
        if not os.fork():
            signal.alarm(20)
            os._exit(remote.describe(sys.argv[1])["size"] != size)
        sys.exit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-c", program, server.put("a.txt", b"text")], check=True)


def test_a_server_that_ignores_ranges(server, build):
    server.ranges = False
    texts = sentences(1500)
    assert build.texts(server.put("a.jsonl", encoded("jsonl", texts)), shard_bytes=10**5) == texts


@pytest.mark.parametrize(("fault", "cause", "tries"), [(503, "HTTP 503", 7), (403, "refused", 1)])
def test_retries_are_bounded_and_errors_show_no_credential(server, build, fault, cause, tries):
    url = server.put("a.jsonl", encoded("jsonl", TEXTS)).replace("//", "//me:" + "hunter" + "2@")
    server.fail("a.jsonl", *[fault] * 20)
    with pytest.raises(TokenmillError, match=cause) as caught:
        build(f"{url}?key=hunter3", on_error="skip")
    assert 20 - len(server.faults) == tries
    assert f"{server.url}/a.jsonl" in str(caught.value)
    assert "hunter" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_another_librarys_message_is_scrubbed():
    options = {"secret": "hunter2", "headers": {"Authorization": "Bearer hunter3"}}
    text = "bad hunter2, hunter3, hunter4 at https://me:pw@cdn/x?sig=hunter5 today"
    scrubbed = remote.scrub(text, "s3://id:hunter4@bucket/x", options)
    assert scrubbed == "bad ***, ***, *** at https://cdn/x today"
    assert remote.display("s3://id:hun/ter+6@bucket/x") == "s3://bucket/x"
    for url in ("http://host:80/a@b", "http://[::1]/a@b", "hf://datasets/a/b@main"):
        assert remote.display(url) == url


def test_urls_that_cannot_be_read(server, build, monkeypatch):
    assert "does not exist" in build.error(f"{server.url}/missing.jsonl")
    assert "each file" in build.error(f"{server.url}/*.jsonl")
    assert "nosuch" in build.error("nosuch://a/b.jsonl")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "`pip install gcsfs`" in build.error("gs://bucket/a.jsonl")


def test_an_object_that_is_replaced_while_it_is_read(server):
    options = ReadOptions()
    files = list_sources(server.put("a.txt", b"old"), options).files
    server.put("a.txt", b"new")
    with pytest.raises(TokenmillError, match="changed"):
        list(cut_into_units(files, 2**20, options)[0].blocks(options))


def test_a_folder_on_any_other_file_system(tmp_path, build):
    fs, path = remote.filesystem(f"memory://{tmp_path.name}")
    fs.pipe(f"{path}/a.jsonl", encoded("jsonl", TEXTS))
    assert build.texts(f"memory://{tmp_path.name}") == TEXTS


@pytest.mark.parametrize("pattern", ["*.jsonl", "a*.jsonl", "*/keep/*.jsonl", "ab*/keep"])
def test_a_glob_does_not_list_the_whole_bucket(build, pattern):
    from moto.server import ThreadedMotoServer

    def note(parsed, **_):
        seen.extend(entry["Key"] for entry in parsed.get("Contents", ()))

    seen, moto = [], ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        options = {"endpoint_url": "http://{}:{}".format(*moto.get_host_and_port())}
        fs, _ = remote.filesystem("s3://globbed", options)
        fs.makedirs("globbed", exist_ok=True)
        for name in ("a.jsonl", "abc/keep/b.jsonl", "other/far/c.jsonl"):
            fs.pipe(f"globbed/{name}", encoded("jsonl", [name]))
        fs.s3.meta.events.register("after-call.s3.ListObjectsV2", note)
        expected = "abc/keep/b.jsonl" if "keep" in pattern else "a.jsonl"
        assert build.texts(f"s3://globbed/{pattern}", storage_options=options) == [expected]
        assert expected in seen
        assert "other/far/c.jsonl" not in seen
    finally:
        moto.stop()


def test_a_bucket_is_read_like_a_folder(tmp_path, build):
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = "http://{}:{}".format(*moto.get_host_and_port())
        options = {"endpoint_url": endpoint, "key": "testing", "secret": "hunter2"}
        fs, _ = remote.filesystem("s3://corpus", options)
        fs.mkdir("corpus")
        names = ["train/a.jsonl", "train/b.parquet", "test/c.jsonl.zst", "README.md", ".x/d.jsonl"]
        for name in names:
            path = save(tmp_path / name, "about" if name == "README.md" else TEXTS)
            fs.pipe(f"corpus/v[1]/{name}", path.read_bytes())
        fs.pipe("corpus/v[1]/cache/.unfinished/plan.json", b"{}")
        build(tmp_path, shard_bytes=3000)
        local = snapshot(build.out)
        for url in ("s3://corpus/v[1]/", "s3://corpus/v[1]/t*"):
            build(url, shard_bytes=3000, storage_options=options)
            assert snapshot(build.out) == local
        assert build.texts("s3://corpus/v[1]/**/*.parquet", storage_options=options) == TEXTS
        assert build.texts("s3://corpus/v[1]/train/a.jsonl", storage_options=options) == TEXTS
        assert "does not exist" in build.error("s3://corpus/nothing", storage_options=options)
        assert "No file matches" in build.error("s3://corpus/*.csv", storage_options=options)
    finally:
        moto.stop()
