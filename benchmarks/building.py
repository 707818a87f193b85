"""Text to stored tokens, whole process, on every core.

Sections: start, engine, libraries, bert, t5, formats, files, scale, ids, words, document, capped.
"""

import functools
import gzip
import json
import os
import shutil
from pathlib import Path

import harness
from harness import BERT, CORES, GPT2, Sample

T5 = "google-t5/t5-small"


def texts_in(path):
    with open(path, "rb") as file:
        yield from (json.loads(line)["text"] for line in file)


def bare_gigatoken(files, tokenizer):
    """It stores nothing. Like every peer here, it returns the tokens that are not special."""
    import awkward
    import gigatoken

    engine = gigatoken.Tokenizer.from_json(Path(tokenizer).read_bytes())
    return int(awkward.sum(awkward.num(engine.encode_files(gigatoken.JsonlFileSource(files)))))


def script(files, tokenizer, out):
    """What anyone would write. The library uses every core."""
    import numpy as np
    import tokenizers

    engine = tokenizers.Tokenizer.from_file(tokenizer).compile()
    os.mkdir(out)
    with open(f"{out}/ids", "wb") as stored:
        for file in files:
            texts = list(texts_in(file))
            for first in range(0, len(texts), 1000):
                found = engine.encode_batch(texts[first : first + 1000])
                np.concatenate(list(map(ids_of, found))).astype(np.uint16).tofile(stored)
    return os.path.getsize(f"{out}/ids") // 2


def ids_of(encoding):
    import numpy as np

    return np.from_dlpack(encoding.ids_dlpack)


@functools.cache
def one_thread_engine(tokenizer):
    """For the libraries, which run a process on each core."""
    import tokenizers

    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(tokenizer).compile()


def with_datatrove(files, tokenizer, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    class OnTheNewEngine(DocumentTokenizer):  # its own way to load needs tokenizers 0.2x
        tokenizer = property(lambda self: one_thread_engine(tokenizer))
        token_size, token_format = 2, "H"

    steps = [
        JsonlReader(os.path.dirname(files[0]), glob_pattern="*.jsonl"),
        OnTheNewEngine(f"{out}/tokens", tokenizer, eos_token=None, shuffle_documents=False),
    ]
    LocalPipelineExecutor(steps, len(files), CORES, f"{out}/logs", start_method="fork").run()
    return sum(path.stat().st_size // 2 for path in Path(out).glob("tokens/*.ds"))


def with_datasets(files, tokenizer, out):
    import datasets
    import pyarrow.compute

    def encode(batch):
        return {"ids": list(map(ids_of, one_thread_engine(tokenizer).encode_batch(batch["text"])))}

    data = datasets.Dataset.from_json(files, cache_dir=out)
    data = data.map(encode, batched=True, num_proc=CORES, remove_columns=data.column_names)
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(data.data["ids"])).as_py()


def encode_for_litdata(file, tokenizer):
    import numpy as np

    engine, texts = one_thread_engine(tokenizer), list(texts_in(file))
    for first in range(0, len(texts), 1000):
        for found in engine.encode_batch(texts[first : first + 1000]):
            yield ids_of(found).astype(np.uint16)


def with_litdata(files, tokenizer, out):
    import litdata

    litdata.optimize(
        functools.partial(encode_for_litdata, tokenizer=tokenizer),
        files,
        out,
        chunk_size=2**24,
        item_loader=litdata.TokensLoader(),
        num_workers=CORES,
        start_method="fork",
    )
    return sum(chunk["dim"] for chunk in json.loads(Path(out, "index.json").read_text())["chunks"])


class Builds:
    """Makes contenders that report MB of text a second, and keeps each one's count of tokens."""

    def __init__(self, bench, corpus, tokenizer=GPT2):
        import tokenmill

        self.bench, self.corpus, self.tokens, self.fingerprints = bench, corpus, [], []
        # Everyone loads the tokenizer from disk, so that no one waits for the Hub.
        self.tokenizer = bench.scratch("tokenizer")
        tokenmill.build(["a text"], self.tokenizer, tokenizer=tokenizer, progress=False)
        self.python = bench.peer("fresh")

    def ours(self, *flags, source=None, megabytes=None):
        def contender():
            out = self.bench.scratch()
            words = "build", source or self.bench.corpus(self.corpus), "--out", out
            run = self.bench.tokenmill(
                *words, "--tokenizer", self.tokenizer, *flags, python=self.python
            )
            manifest = json.loads((out / "manifest.json").read_text())
            self.split, ids = manifest["splits"]["train"], manifest["vocabulary"]
            added = self.split["documents"] * len(ids["before"] + ids["after"])
            self.tokens.append(self.split["tokens"] - added)
            self.fingerprints.append(self.split["fingerprint"])
            return self._sample(run, megabytes)

        return contender

    def theirs(self, function, python=None):
        def contender():
            # Without its template, a tokenizer gives every peer the text's own tokens only.
            bare = json.loads((self.tokenizer / "tokenizer/tokenizer.json").read_text())
            (path := self.bench.work / "bare.json").write_text(
                json.dumps(bare | {"post_processor": None})
            )
            out = [] if function.__name__.startswith("bare") else [self.bench.scratch()]
            run = self.bench.call(
                function, self.bench.files(self.corpus), path, *out, python=python or self.python
            )
            self.tokens.append(run.value)
            return self._sample(run)

        return contender

    def libraries(self):
        python = self.bench.peer("builders")
        peers = {"datatrove": with_datatrove, "datasets": with_datasets, "LitData": with_litdata}
        found = {name: self.theirs(function, python) for name, function in peers.items()}
        return {"a ten-line script": self.theirs(script)} | found

    def agree(self):
        """A few texts spell a special token, which peers take for that token and we do not."""
        close = [abs(count / self.tokens[0] - 1) < 1e-4 for count in self.tokens]
        self.bench.agree(
            f"their count of tokens, to 1 in 10,000 ({self.tokens[0]:,})", True, *close
        )

    def _sample(self, run, megabytes=None):
        return Sample((megabytes or self.bench.megabytes(self.corpus)) / run.seconds, run.memory)


def start(bench):
    builds, one = Builds(bench, "prose"), bench.work / "one.jsonl"
    one.write_text('{"text": "The mill turns."}\n')
    tokenizer = builds.tokenizer / "tokenizer/tokenizer.json"
    contenders = {
        "tokenmill": lambda: 1 / builds.ours(source=one, megabytes=1)().value,
        "a ten-line script": lambda: (
            bench.call(script, [one], tokenizer, bench.scratch(), python=builds.python).seconds
        ),
    }
    bench.compare("One document", "seconds", contenders, repeats=2 * bench.options.repeats + 1)


def engine(bench):
    builds = Builds(bench, "code")
    contenders = {"tokenmill": builds.ours(), "bare gigatoken": builds.theirs(bare_gigatoken)}
    ours, bare = bench.compare("GPT-2 on the code", "MB/s", contenders).values()
    builds.agree()
    bench.target("over bare gigatoken", ours / bare, at_least=1.2)
    bench.target("MB in the largest process", bench.memory["tokenmill"], at_most=600)
    share = bench.memory["tokenmill"] / bench.memory["bare gigatoken"]
    bench.target("that over gigatoken's memory", share, at_most=0.1)


def libraries(bench, tokenizer=GPT2, title="GPT-2"):
    corpus = "prose" if tokenizer == GPT2 else bench.spellable("prose", tokenizer)
    builds = Builds(bench, corpus, tokenizer)
    peers = builds.libraries()
    mine = {
        "tokenmill": builds.ours(),
        "tokenmill, their engine": builds.ours("--reference-engine"),
    }
    found = bench.compare(f"{title} on the prose", "MB/s", mine | peers)
    builds.agree()
    fastest = max(found[name] for name in peers)
    bench.target("over the fastest peer", found["tokenmill"] / fastest, at_least=1.8)


def bert(bench):
    libraries(bench, BERT, "BERT")


def t5(bench):
    libraries(bench, T5, "T5")


def formats(bench):
    import pyarrow as pa
    import pyarrow.parquet

    folder, builds = bench.scratch("formats"), Builds(bench, "code")
    for name in ("parquet", "zstd"):
        (folder / name).mkdir(parents=True)
    with gzip.open(folder / "one.jsonl.gz", "wb", 3) as whole:
        for file in bench.files("code"):
            whole.write(data := file.read_bytes())
            with pa.output_stream(folder / "zstd" / f"{file.name}.zst") as packed:
                packed.write(data)
            table = pa.table({"text": list(texts_in(file))})
            path = folder / "parquet" / f"{file.stem}.parquet"
            pyarrow.parquet.write_table(table, path, row_group_size=1000)
    sources = {"Parquet": "parquet", "zstd JSON Lines": "zstd", "one gzip file": "one.jsonl.gz"}
    others = {name: builds.ours(source=folder / path) for name, path in sources.items()}
    found = bench.compare("The code in other formats", "MB/s", {"plain": builds.ours()} | others)
    bench.agree("their fingerprints", *builds.fingerprints)
    for name in others:
        bench.target(f"{name} over plain", found[name] / found["plain"], at_least=0.7)
    shutil.rmtree(folder)


def short_texts(bench, count, length):
    text = "".join(text for file in bench.files("prose") for text in texts_in(file))
    starts = range(0, len(text) - length, max((len(text) - length) // count, 1))
    return [f"{n} {text[start : start + length]}" for n, start in enumerate(starts[:count])]


def files(bench):
    folder, builds, contenders = bench.scratch("files"), Builds(bench, "prose"), {}
    for count in (10_000, 100_000):
        (source := folder / str(count)).mkdir(parents=True)
        for number, text in enumerate(short_texts(bench, count, 1000)):
            (source / f"{number}.txt").write_text(text)
        contenders[f"{count:,} files"] = builds.ours(source=source, megabytes=count / 1000)
    few, many = bench.compare(
        "Text files of 1,000 characters", "1,000 files/s", contenders
    ).values()
    bench.target("100,000 over 10,000", many / few, at_least=1)
    print(f"- 100,000 files became {builds.split['shards']} shards")
    shutil.rmtree(folder)


def scale(bench):
    builds, tiny = Builds(bench, "prose"), bench.work / "tiny.jsonl"
    texts = short_texts(bench, 1_000_000, 120)
    tiny.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def per_token(source):
        sample = builds.ours(source=source, megabytes=1)()
        return Sample(sample.value * builds.split["tokens"] / 1e6, sample.memory)

    sources = {"prose": bench.corpus("prose"), "code": bench.corpus("code"), "a million tiny": tiny}
    contenders = {name: lambda path=path: per_token(path) for name, path in sources.items()}
    found = bench.compare("Other corpora", "M tokens/s", contenders)
    for name, least in zip(list(sources)[1:], (1, 0.8), strict=True):
        bench.target(f"{name} over prose", found[name] / found["prose"], at_least=least)


def ids(bench):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet

    random, path, python = np.random.default_rng(0), bench.work / "ids.parquet", bench.peer("fresh")
    bounds = np.append(0, random.integers(5, 30, 5_000_000).cumsum())
    rows = pa.ListArray.from_arrays(bounds, random.integers(0, 50_000, bounds[-1], np.int32))
    pyarrow.parquet.write_table(pa.table({"input_ids": rows}), path, row_group_size=100_000)
    fingerprints = []

    def timed(*words):
        words = *words, path, "--out", (out := bench.scratch()), "--vocab-size", 50_000
        run = bench.tokenmill(*words, python=python)
        manifest = json.loads((out / "manifest.json").read_text())
        fingerprints.append(manifest["splits"]["train"]["fingerprint"])
        return Sample(run.seconds, run.memory)

    contenders = {
        "build --ids-field": lambda: timed("build", "--ids-field", "input_ids"),
        "import": lambda: timed("import", "--format", "parquet"),
    }
    built, imported = bench.compare("5 million tiny rows of ids", "seconds", contenders).values()
    bench.agree("their fingerprints", *fingerprints)
    bench.target("the build's time over the import's", built / imported, at_most=2)
    path.unlink()


def words(bench):
    """The worst case for an engine that remembers words."""
    import numpy as np

    builds, folder, contenders = Builds(bench, "prose"), bench.scratch("words"), {}
    for megabytes in (200, 800):
        (source := folder / str(megabytes)).mkdir(parents=True)
        for part in range(megabytes // 10):
            letters = np.random.default_rng(part).integers(97, 123, (1000, 10_000), np.uint8)
            letters[:, ::10] = ord(" ")
            lines = (b'{"text": "%b"}\n' % row.tobytes() for row in letters)
            (source / f"{part}.jsonl").write_bytes(b"".join(lines))
        contenders[f"{megabytes} MB"] = builds.ours(source=source, megabytes=megabytes)
    bench.compare("Words that never repeat", "MB/s", contenders, repeats=1)
    less, more = bench.memory.values()
    bench.target("memory for four times the text", more / less, at_most=1.15)
    shutil.rmtree(folder)


def document(bench):
    """A document is held whole, and as a string it takes 4 bytes a character if it has an emoji."""
    builds, contenders = Builds(bench, "prose"), {}
    for name in ("code", "prose"):
        text = ""
        for file in bench.files(name):
            if len(text) < 10**8:
                text += "\n".join(t for t in texts_in(file) if name == "prose" or t.isascii())
        text = text.encode()[: 10**8].decode(errors="ignore")
        (path := bench.work / f"huge-{name}.jsonl").write_text(
            json.dumps({"text": text}, ensure_ascii=False)
        )

        def dedup():
            out = "--out", bench.scratch("unique"), "--min-span", 50, "--memory", "500MB"
            run = bench.tokenmill("dedup", bench.work / "scratch", *out)
            return Sample(100 / run.seconds, run.memory)

        contenders[f"build, {name}"] = builds.ours(source=path, megabytes=100)
        contenders[f"dedup of spans, {name}"] = dedup
    bench.compare("One document of 100 MB", "MB/s", contenders)


def capped(bench):
    builds, cap = Builds(bench, "code"), ("--max-tokens", 300_000_000)
    contenders = {
        name: lambda flags=flags: 1 / builds.ours(*cap, *flags, megabytes=1)().value
        for name, flags in {"every core": (), "--workers 1": ("--workers", 1)}.items()
    }
    bench.compare("The first 300 million tokens of the code", "seconds", contenders)
    bench.agree("their fingerprints", *builds.fingerprints)


def main(bench):
    against_peers = start, engine, libraries, bert, t5
    for section in (*against_peers, formats, files, scale, ids, words, document, capped):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
