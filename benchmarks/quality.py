"""Quality rules beside datatrove's and the release's, and search.

Sections: agreement, speed, code, search.
"""

import json
import time
from collections import defaultdict
from functools import partial
from itertools import islice

import harness
from harness import CORES, GPT2, Sample

VERDICTS = "gopher_quality", "gopher_repetition", "c4", "fineweb"
OF_EACH_KIND = 500  # documents whose verdicts are compared
PEER_PART = 16  # datatrove is timed on one document in so many, or it would take most of an hour
PHRASES = {"a rare phrase": "the quick brown fox", "a common one": "return -EINVAL;"}


def records(files):
    for file in files:
        with open(file, encoding="utf-8") as lines:
            yield from map(json.loads, lines)


def write_texts(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def filters():
    """One for each of VERDICTS."""
    from datatrove.pipeline import filters

    return [
        filters.GopherQualityFilter(),
        filters.GopherRepetitionFilter(),
        filters.C4QualityFilter(),
        filters.FineWebQualityFilter(),
    ]


def datatrove_verdicts(file):
    from datatrove.data import Document

    steps = filters()
    texts = (record["text"] for record in records([file]))
    return [[step.filter(Document(text, "")) is True for step in steps] for text in texts]


def datatrove_seconds(source, work):
    """Without its start, and writing nothing. A document stops at the first rule that it fails."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils.text import split_into_words

    split_into_words("This loads spaCy.", "eng")
    pipeline, started = [JsonlReader(source), *filters()], time.perf_counter()
    LocalPipelineExecutor(pipeline, tasks=CORES, start_method="fork", logging_dir=work).run()
    return time.perf_counter() - started


def agreement(bench):
    """On the documents that are in English, by the package that each comes from."""
    import numpy as np

    import tokenmill

    cache, kinds = tokenmill.open_cache(bench.cache("prose")), defaultdict(list)
    tokenmill.annotate(cache, tokenmill.Quality("language"), progress=False)
    languages = cache.attributes("language")["language"].to_pylist()
    for record, language in zip(records(bench.files("prose")), languages, strict=True):
        if language == "en":
            kinds[record.get("meta", {}).get("package", "prose")].append(record["text"])
    print(f"\n### Verdicts that equal datatrove's\n\n| | documents | {' | '.join(VERDICTS)} |")
    print("|---|--:|--:|--:|--:|--:|")
    equal = []
    for kind, texts in sorted(kinds.items()):
        file = write_texts(bench.work / "english.jsonl", texts[-OF_EACH_KIND:])
        own = tokenmill.build(file, bench.scratch(), tokenizer=GPT2, progress=False)
        table = tokenmill.annotate(own, tokenmill.Quality(), progress=False).attributes(VERDICTS)
        theirs = bench.call(datatrove_verdicts, file, python=bench.peer("curation")).value
        equal.append(np.column_stack(table.columns) == theirs)
        shares = " | ".join(f"{share:.1%}" for share in equal[-1].mean(axis=0))
        print(f"| {kind} | {len(theirs):,} | {shares} |", flush=True)
    print()
    for name, share in zip(VERDICTS, np.concatenate(equal).mean(axis=0), strict=True):
        bench.target(f"agreement on {name}", share, at_least=0.97)


def speed(bench):
    cache, size, part = bench.cache("prose"), bench.megabytes("prose"), bench.scratch("part")
    sampled = list(islice(records(bench.files("prose")), 0, None, PEER_PART))
    shards = [[] for _ in range(CORES)]
    for text in sorted((record["text"] for record in sampled), key=len, reverse=True):
        min(shards, key=lambda shard: sum(map(len, shard))).append(text)
    for number, shard in enumerate(shards):
        write_texts(part / f"{number}.jsonl", shard)
    characters = sum(len(record["text"]) for record in records(bench.files("prose")))
    part_size = size * sum(len(record["text"]) for record in sampled) / characters

    def ours():
        run = bench.tokenmill("annotate", cache, "quality", "--overwrite")
        return Sample(size / run.seconds, run.total_memory)

    def theirs():
        run = bench.call(datatrove_seconds, part, bench.scratch(), python=bench.peer("curation"))
        return Sample(part_size / run.value, run.total_memory)

    compile_kernels(bench, cache)
    contenders = {"tokenmill": ours, "datatrove": theirs}
    title = f"Judging {size:,.0f} MB of prose by gopher c4 fineweb"
    speeds = bench.compare(title, "MB/s", contenders)
    bench.target("against datatrove", speeds["tokenmill"] / speeds["datatrove"], at_least=20)


def compile_kernels(bench, cache):
    """That happens once on a machine, so it is not timed."""
    elsewhere = "--attributes-dir", bench.scratch("attributes")
    words = "annotate", cache, "quality", "--where", "document = 0", "--overwrite", *elsewhere
    bench.tokenmill(*words, python=bench.peer("fresh"))


def on_the_code(bench, title, command, *words):
    """A command's speed on a tenth of the code and on all of it, where the release runs too."""
    import tokenmill

    whole, tenth = bench.cache("code"), bench.work / "caches" / "code-tenth"
    cap = ["--max-tokens", tokenmill.open_cache(whole).num_tokens // 10, "--overwrite"]
    bench.tokenmill("build", *bench.files("code"), "--out", tenth, "--tokenizer", GPT2, *cap)

    def run(cache):
        done = bench.tokenmill(
            command, cache, *words, "--workers", CORES, python=bench.peer("fresh")
        )
        tokens = tokenmill.open_cache(cache).num_tokens
        return Sample(tokens / done.seconds / 1e6, done.total_memory)

    contenders = {"a tenth": partial(run, tenth)} | bench.beside_release("all", partial(run, whole))
    speeds = bench.compare(title, "M tokens/s", contenders)
    growth = bench.memory["all"] / bench.memory["a tenth"]
    bench.target("memory against a tenth", growth, at_most=1.25)
    return speeds


def code(bench):
    compile_kernels(bench, bench.cache("code"))
    speeds = on_the_code(bench, "All the rules on the code", "annotate", "quality", "--overwrite")
    bench.against_release(speeds, "all", at_least=3.5)


def search(bench):
    import tokenmill

    words = PHRASES["a rare phrase"]
    found = on_the_code(bench, "The command `search` on the code", "search", words)
    bench.target("M tokens/s", found["all"], at_least=200)
    cache, hits = tokenmill.open_cache(bench.cache("code")), {}

    def run(phrase):
        started = time.perf_counter()
        hits[phrase] = len(tokenmill.search(cache, phrase))
        return cache.num_tokens / (time.perf_counter() - started) / 1e6

    contenders = {name: partial(run, phrase) for name, phrase in PHRASES.items()}
    bench.compare("All the hits, from Python", "M tokens/s", contenders)
    counts = [[r["text"].count(phrase) for phrase in hits] for r in records(bench.files("code"))]
    bench.agree(f"the hits, {hits}", [*hits.values()], [*map(sum, zip(*counts, strict=True))])


def main(bench):
    for section in agreement, speed, code, search:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
