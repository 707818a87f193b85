"""Loading from a distant bucket, and from a cache of ten trillion tokens.

Sections: bucket, local_blocks, shards, huge.
"""

import asyncio
import os
import shutil
import sys
import threading
import time
from functools import partial

import harness

DELAY = 0.03
SEQ_LEN = 2048


class SlowBucket:
    """Serves a folder as S3 does, on loopback, 30 ms late. It counts the bytes that it sends."""

    def __init__(self, root):
        from aiohttp import web

        self.root, self.sent, self.requests = root, 0, 0
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(
            loop.create_server(web.Server(self.answer, loop=loop), "127.0.0.1", 0, backlog=1024)
        )
        threading.Thread(target=loop.run_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.options = {"key": "dummy", "secret": "dummy", "endpoint_url": url}

    async def answer(self, request):
        from aiohttp import web

        await asyncio.sleep(DELAY)
        path = self.root / request.path.removeprefix("/bucket/")
        size = path.stat().st_size
        start, stop, _ = request.http_range.indices(size)
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        self.requests += 1
        self.sent += len(body) * (request.method == "GET")
        if "Range" not in request.headers:
            return web.Response(body=body)
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}
        return web.Response(body=body, status=206, headers=headers)


def one_rank(cache, options, steps):
    """The tokens of an epoch, or of some exact steps; their sum; and the seconds with opening."""
    import s3fs  # noqa: F401  (its import is not part of loading)

    import tokenmill

    started, tokens, total = time.perf_counter(), 0, 0
    for batch in tokenmill.Loader(
        cache,
        storage_options=options,
        seq_len=SEQ_LEN,
        global_batch_size=32,
        shuffle=True if steps else tokenmill.BlockShuffle(),
        **{"steps": steps} if steps else {},
    ):
        tokens += batch["input_ids"].size
        total += int(batch["input_ids"][:, ::64].sum())
    return tokens, total, time.perf_counter() - started


def bucket(bench):
    import tokenmill

    cache, url = bench.cache("code"), "s3://bucket"
    server, sums = SlowBucket(cache), {}

    def contender(source, steps=None):
        run = bench.call(one_rank, source, server.options, steps)
        tokens, total, seconds = run.value
        sums.setdefault(steps, []).append(total)
        return harness.Sample(tokens / seconds / 1e6, run.memory)

    places = {"bucket": url, "local disk": cache}
    contenders = {name: partial(contender, place) for name, place in places.items()}
    found = bench.compare("BlockShuffle, an epoch at 32 rows of 2,048", "M tokens/s", contenders)
    bench.agree("the ids of the epoch", *sums[None])
    bench.target("M tokens/s from the bucket", found["bucket"], at_least=20)
    used = 2 * tokenmill.open_cache(cache).num_tokens * bench.options.repeats
    bench.target("bytes fetched over bytes used", server.sent / used, at_most=1.2)
    for steps in (40, 200):  # opening the cache is much of the shorter run
        contender(cache, steps)
        contenders = bench.beside_release("tokenmill", partial(contender, url, steps))
        title = f"The exact shuffle from the bucket, the first {steps} steps"
        found = bench.compare(title, "M tokens/s", contenders)
        bench.agree("the ids, with those from the local disk", *sums[steps])
        bench.against_release(found, "tokenmill", at_least=5)


def some_steps(cache, options, share, packing):
    """The tokens of one of 8 ranks, the rows' share of padding, and the seconds."""
    import s3fs  # noqa: F401

    import tokenmill

    view = tokenmill.open_cache(cache, storage_options=options).sample(share)
    settings = {"seq_len": SEQ_LEN, "global_batch_size": 32, "rank": 0, "world_size": 8}
    loader = tokenmill.Loader(
        view, packing=packing, shuffle=tokenmill.BlockShuffle(), steps=1024, **settings
    )
    counts, started = loader.counts(), time.perf_counter()
    tokens = sum(batch["input_ids"].size for batch in loader)
    return tokens, counts.padding / counts.rows / SEQ_LEN, time.perf_counter() - started


def local_blocks(bench):
    server, notes = SlowBucket(bench.cache("code")), {}

    def contender(name, share, packing):
        server.sent = server.requests = 0
        run = bench.call(some_steps, "s3://bucket", server.options, share, packing)
        tokens, padding, seconds = run.value
        notes[name] = (
            f"{server.requests:,} requests, {server.sent / 2 / tokens:.2f} times the bytes used, "
            f"{padding:.2%} padding"
        )
        return tokens / seconds / 1e6

    within = {"name": "best_fit", "block_tokens": 2**17}
    cases = {
        "concat": (1, "concat"),
        "best_fit": (1, "best_fit"),
        "best_fit in blocks": (1, within),
        "a view of a quarter, concat": (0.25, "concat"),
        "a view of a quarter, best_fit in blocks": (0.25, within),
    }
    contenders = {name: lambda n=name: contender(n, *cases[n]) for name in cases}
    bench.compare("BlockShuffle from a bucket, 4 rows of a batch", "M tokens/s", contenders)
    for name, note in notes.items():
        print(f"- {name}: {note}")


def synthetic_cache(path, shards, tokens=50_000_000, per_document=1000, originals=4):
    """Shards that each have files and names of their own, as hard links to a few random shards.

    So a loader opens and checks as much as in a real cache, with every page already in memory.
    """
    import msgspec
    import numpy as np

    from tokenmill.cache.documents import ORIGINS, Documents
    from tokenmill.cache.stored import format
    from tokenmill.cache.stored.commits import CommitRecord, add_up
    from tokenmill.cache.stored.shards import shard_name
    from tokenmill.cache.stored.spec import CacheSpec
    from tokenmill.cache.writing.shard_writer import ShardWriter
    from tokenmill.storage.local import LocalFolder
    from tokenmill.tokenization.vocabulary import Vocabulary

    if (path / "manifest.json").exists():
        return path
    shutil.rmtree(path, ignore_errors=True)
    folder, ids, count = LocalFolder(path), Vocabulary(size=2**16), tokens // per_document
    random, written, receipts = np.random.default_rng(0), [], []
    for _ in range(min(originals, shards)):
        lengths = random.integers(1, 2 * per_document, count)
        values = random.integers(ids.size, size=lengths.sum(), dtype=ids.dtype)
        with ShardWriter(folder, "train", ids.dtype) as writer:
            writer.add(Documents(values, lengths, {ORIGINS: np.arange(count)}))
            written.append(writer.commit())
    for number in range(shards):
        original = written[number % originals]
        checksums = list(original.checksums)
        checksums[format.STORED_COLUMNS.index(format.ORIGINS)] = number  # a loader never reads it
        for column in (format.TOKENS, format.ENDS, format.PAGES):
            names = (shard_name("train", each, column) for each in (original.checksums, checksums))
            os.link(*map(folder.locate, names))
        shard = msgspec.structs.replace(original, checksums=tuple(checksums))
        receipts.append(CommitRecord(key="", shards={"train": shard}, records=[("ids", count)]))
    manifest, files = add_up(CacheSpec.of({}, ids, {}), receipts, {}, None, {})
    for name, data in {**files, "manifest.json": msgspec.json.encode(manifest)}.items():
        folder.write(name, data)
    return path


def in_a_loop(cache):
    """Million tokens a second, once the read-ahead has its full size."""
    import tokenmill

    batches = iter(tokenmill.Loader(cache, seq_len=SEQ_LEN, global_batch_size=32, epochs=None))
    for steps in (213, 384):  # each ends where a read does
        started = time.perf_counter()
        for _ in range(steps):
            next(batches)
    return steps * 32 * SEQ_LEN / (time.perf_counter() - started) / 1e6


def shards(bench):
    def contender(cache):
        run = bench.call(in_a_loop, cache, one_core=True)
        return harness.Sample(run.value, run.memory)

    counts = 4, 2000, 200_000
    caches = {n: synthetic_cache(bench.work / f"shards-{n}", n) for n in counts}
    contenders = {f"{n:,} shards": lambda c=cache: contender(c) for n, cache in caches.items()}
    bench.compare("The exact shuffle, 32 rows of 2,048", "M tokens/s", contenders)


def huge(bench):
    path = synthetic_cache(bench.work / "shards-200000", 200_000)
    settings = "seq_len=8192, global_batch_size=16384, rank=4095, world_size=4096"

    def contender(step):
        code = f"import tokenmill; tokenmill.Loader({str(path)!r}, {settings})[{step}]"
        run = bench.command(sys.executable, "-c", code)
        return harness.Sample(run.seconds, run.memory)

    contenders = {f"step {s:,}": lambda s=s: contender(s) for s in (0, 74_000)}
    title = "A new process's first batch, 10 trillion tokens, rank 4,095 of 4,096"
    bench.target("seconds", max(bench.compare(title, "seconds", contenders).values()), at_most=2)
    bench.target("MB", max(bench.memory.values()), at_most=300)


def main(bench):
    for section in (bucket, local_blocks, shards, huge):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
