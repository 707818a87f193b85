"""Text to stored tokens, whole process, on every core.

Sections: code, prose, encoders, formats.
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
SCRIPT = "a ten-line script"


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

    def ours(self, source=None, megabytes=None):
        def contender():
            out = self.bench.scratch()
            words = "build", source or self.bench.corpus(self.corpus), "--out", out
            run = self.bench.tokenmill(*words, "--tokenizer", self.tokenizer, python=self.python)
            manifest = json.loads((out / "manifest.json").read_text())
            split, ids = manifest["splits"]["train"], manifest["vocabulary"]
            added = split["documents"] * len(ids["before"] + ids["after"])
            self.tokens.append(split["tokens"] - added)
            self.fingerprints.append(split["fingerprint"])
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
        return {name: self.theirs(function, python) for name, function in peers.items()}

    def agree(self):
        """A few texts spell a special token, which peers take for that token and we do not."""
        close = [abs(count / self.tokens[0] - 1) < 1e-4 for count in self.tokens]
        self.bench.agree(
            f"their count of tokens, to 1 in 10,000 ({self.tokens[0]:,})", True, *close
        )

    def _sample(self, run, megabytes=None):
        return Sample((megabytes or self.bench.megabytes(self.corpus)) / run.seconds, run.memory)


def code(bench):
    builds = Builds(bench, "code")
    contenders = bench.beside_release("tokenmill", builds.ours())
    contenders["bare gigatoken"] = builds.theirs(bare_gigatoken)
    found = bench.compare("GPT-2 on the code", "MB/s", contenders)
    builds.agree()
    bench.target("over bare gigatoken", found["tokenmill"] / found["bare gigatoken"], at_least=1)
    bench.target("MB in the largest process", bench.memory["tokenmill"], at_most=600)


def prose(bench):
    builds = Builds(bench, "prose")
    contenders = {"tokenmill": builds.ours(), SCRIPT: builds.theirs(script)}
    found = bench.compare("GPT-2 on the prose", "MB/s", contenders | builds.libraries())
    builds.agree()
    bench.target("over the script", found["tokenmill"] / found[SCRIPT], at_least=1.5)


def encoders(bench):
    """What the `fast` extra gives. The script runs the engine that a build has without it."""
    for title, tokenizer in {"BERT": BERT, "T5": T5}.items():
        builds = Builds(bench, bench.spellable("prose", tokenizer), tokenizer)
        contenders = {"tokenmill": builds.ours(), SCRIPT: builds.theirs(script)}
        found = bench.compare(f"{title} on the prose", "MB/s", contenders)
        builds.agree()
        bench.target("over the script", found["tokenmill"] / found[SCRIPT], at_least=1.8)


def formats(bench):
    import pyarrow as pa
    import pyarrow.parquet

    folder, builds = bench.scratch("formats"), Builds(bench, "code")
    files = bench.files("code")[:2]
    for name in ("plain", "parquet", "zstd"):
        (folder / name).mkdir(parents=True)
    with gzip.open(folder / "one.jsonl.gz", "wb", 3) as whole:
        for file in files:
            (folder / "plain" / file.name).symlink_to(file)
            whole.write(data := file.read_bytes())
            with pa.output_stream(folder / "zstd" / f"{file.name}.zst") as packed:
                packed.write(data)
            table = pa.table({"text": list(texts_in(file))})
            path = folder / "parquet" / f"{file.stem}.parquet"
            pyarrow.parquet.write_table(table, path, row_group_size=1000)
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    sources = {
        "JSON Lines": "plain",
        "Parquet": "parquet",
        "zstd JSON Lines": "zstd",
        "one gzip file": "one.jsonl.gz",
    }
    contenders = {name: builds.ours(folder / path, megabytes) for name, path in sources.items()}
    found = bench.compare(f"{megabytes:,.0f} MB of the code in each format", "MB/s", contenders)
    bench.agree("their fingerprints", *builds.fingerprints)
    plain = found.pop("JSON Lines")
    for name, speed in found.items():
        bench.target(f"{name} over plain", speed / plain, at_least=0.7)
    shutil.rmtree(folder)


def main(bench):
    for section in (code, prose, encoders, formats):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
