"""Near-duplicates and contamination.

Sections: duplicates, split, curve, copies, contamination, memory.
"""

import json
import random
import re
from functools import partial
from itertools import islice, pairwise

import harness
from harness import CORES, GPT2, Sample

SEEDS = 10
CURVE_DOCUMENTS = 8000
PLANTED, UNPLANTED = 1000, 50_000


def texts_of(files):
    for file in files:
        with open(file, encoding="utf-8") as lines:
            yield from (json.loads(line)["text"] for line in lines)


def write_texts(path, texts):
    with open(path, "w", encoding="utf-8") as out:
        out.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def marked(cache, name):
    import tokenmill

    return tokenmill.open_cache(cache).attributes(name)[name].to_numpy()


def datatrove_minhash(source, work, split_at_spaces):
    """Its three stages that find the duplicates. The fourth, which writes a corpus, is left out."""
    from pathlib import Path

    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils.word_tokenizers import WhitespaceTokenizer

    class Split(WhitespaceTokenizer):
        """Faster than any of its own, which all use spaCy."""

        word_tokenize = staticmethod(str.split)

    words = Split() if split_at_spaces else "eng"
    signatures = minhash.MinhashDedupSignature(f"{work}/signatures", language=words)
    stages = [
        ([JsonlReader(source, glob_pattern="*.jsonl"), signatures], CORES),
        ([minhash.MinhashDedupBuckets(f"{work}/signatures", f"{work}/pairs")], 14),
        ([minhash.MinhashDedupCluster(f"{work}/pairs", f"{work}/removed")], 1),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        how = {"workers": min(CORES, tasks), "logging_dir": f"{work}/logs/{number}"}
        LocalPipelineExecutor(pipeline, tasks=tasks, start_method="fork", **how).run()
    return sum(path.stat().st_size // 4 for path in Path(work, "removed").glob("*.remove"))


def duplicates(bench, split_at_spaces=False):
    peer, whole, files = bench.peer("curation"), bench.cache("prose"), bench.files("prose")
    source = bench.corpus("prose")
    size, found = sum(file.stat().st_size for file in files) / 1e6, {}

    def build():
        return bench.tokenmill("build", *files, "--out", bench.scratch(), "--tokenizer", GPT2)

    def ours(cache, size, before=0):
        run = bench.tokenmill("annotate", cache, "near-duplicates", "--overwrite")
        found["tokenmill"] = int(marked(cache, "duplicate").sum())
        return Sample(size / (before + run.seconds), run.total_memory)

    def theirs():
        arguments = source, bench.scratch(), split_at_spaces
        run = bench.call(datatrove_minhash, *arguments, python=peer)
        found["datatrove"] = run.value
        return Sample(size / run.seconds, run.total_memory)

    ours(whole, 1)  # a cold start would count for much in so short a run
    contenders = {
        "tokenmill, with its build": lambda: ours(bench.work / "scratch", size, build().seconds),
        "tokenmill": partial(ours, bench.work / "scratch", size),
        "datatrove": theirs,
    }
    title = f"Near-duplicates in {size:,.0f} MB of prose" + ", by str.split" * split_at_spaces
    speeds = bench.compare(title, "MB/s", contenders)
    print(f"- duplicates found: {found}")
    bench.target("against datatrove", speeds["tokenmill"] / speeds["datatrove"], at_least=30)


def split(bench):
    duplicates(bench, split_at_spaces=True)


def curve(bench):
    """Every pair of real documents that shares a 5-gram, by its exact Jaccard similarity."""
    import numpy as np
    from scipy import sparse

    from tokenmill.prepare.annotators.array_words import in_groups, normalized
    from tokenmill.prepare.annotators.duplicates.minhash import MinHash

    def common(rows):
        """For each pair of rows, how many values they share."""
        _, columns = np.unique(np.concatenate(rows), return_inverse=True)
        bounds = np.cumsum([0, *map(len, rows)])
        held = sparse.csr_array((np.ones(len(columns), np.int32), columns, bounds))
        return sparse.triu(held @ held.T, 1).tocsr()

    texts = list(islice(texts_of(bench.files("prose")), CURVE_DOCUMENTS))
    shingles = []
    for words in (text.split() for text in normalized(texts)):
        runs = (words[at : at + 5] for at in range(max(len(words) - 4, 1)))
        shingles.append(np.fromiter({hash(b"".join(run)) for run in runs}, np.int64))
    pairs, sizes = common(shingles).tocoo(), np.array(list(map(len, shingles)))
    similarity = pairs.data / (sizes[pairs.row] + sizes[pairs.col] - pairs.data)
    matched, unrelated = np.zeros(len(similarity)), 0
    for seed in range(SEEDS):
        hasher = MinHash(ngram=5, bands=14, rows=8, seed=seed)
        links = common(np.concatenate([hasher.keys(own, own) for own in in_groups(texts)]))
        matched += (found := links[pairs.row, pairs.col] > 0)
        unrelated += links.nnz - found.sum()
    print(f"\n### Matches among {len(texts):,} documents, over {SEEDS} seeds\n")
    print("| Jaccard similarity | pairs | matched | the curve |\n|---|--:|--:|--:|")
    edges = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
    for low, high in pairwise(edges):
        if (within := (low < similarity) & (similarity <= high)).any():
            share = matched[within].mean() / SEEDS
            expected = (1 - (1 - similarity[within] ** 8) ** 14).mean()
            print(f"| {low} to {high} | {within.sum():,} | {share:.3%} | {expected:.3%} |")
    print()
    bench.target("matches between documents that share no 5-gram", unrelated, at_most=0)


def copies(bench):
    def annotate(cache):
        run = bench.tokenmill("annotate", cache, "near-duplicates", "--overwrite")
        return Sample(run.seconds, run.total_memory)

    contenders, text = {}, "Sorry, the page that you asked for was not found."
    for count in 100_000, 1_000_000:
        source = write_texts(bench.work / "copies.jsonl", [text] * count)
        cache = bench.scratch(f"caches/copies-{count}")
        bench.tokenmill("build", source, "--out", cache, "--tokenizer", GPT2)
        contenders[f"{count:,} copies"] = partial(annotate, cache)
    few, many = bench.compare("One cluster of many copies", "seconds", contenders).values()
    bench.agree("the number of duplicates", marked(cache, "duplicate").sum(), count - 1)
    bench.target("time for ten times as many", many / few, at_most=12)


def questions(bench):
    """A file of questions. They are real words in random order, which no real text holds."""
    chance = random.Random(0)
    words = re.findall(r"\b[a-z]{2,}\b", " ".join(islice(texts_of(bench.files("prose")), 500)))
    count = PLANTED + UNPLANTED
    items = [" ".join(chance.choices(words, k=chance.randint(8, 40))) + "?" for _ in range(count)]
    return write_texts(bench.work / "questions.jsonl", items), items


def contamination(bench):
    sets, items = questions(bench)
    texts, chance = list(texts_of(bench.files("prose"))), random.Random(1)
    places = chance.sample(range(len(texts)), min(PLANTED, len(texts)))
    for place, item in zip(places, items, strict=False):
        spaced = re.sub(" ", lambda _: chance.choice([" ", "  ", "\n", ", ", ""]), item)
        texts[place] += f"\n{spaced.upper()}"
    source, cache = write_texts(bench.work / "planted.jsonl", texts), bench.scratch("planted")
    bench.tokenmill("build", source, "--out", cache, "--tokenizer", GPT2)

    def annotate():
        run = bench.tokenmill("annotate", cache, "contamination", sets, "--overwrite")
        return Sample(bench.megabytes("prose") / run.seconds, run.total_memory)

    title = f"Finding {len(items):,} questions in the prose"
    speed = bench.compare(title, "MB/s", {"tokenmill": annotate})["tokenmill"]
    found = marked(cache, "contaminated").nonzero()[0].tolist()
    bench.agree("the documents that were planted and found", sorted(places), found)
    bench.target("MB/s", speed, at_least=20)


def memory(bench):
    import tokenmill

    code, tenth = bench.cache("code"), bench.work / "caches" / "code-tenth"
    cap = ["--max-tokens", tokenmill.open_cache(code).num_tokens // 10, "--overwrite"]
    bench.tokenmill("build", *bench.files("code"), "--out", tenth, "--tokenizer", GPT2, *cap)

    def annotate(cache, share, words):
        run = bench.tokenmill("annotate", cache, *words, "--overwrite")
        return Sample(bench.megabytes("code") * share / run.seconds, run.total_memory)

    for words in ["near-duplicates"], ["contamination", questions(bench)[0]]:
        sizes = {"a tenth": (tenth, 0.1), "all": (code, 1)}
        contenders = {name: partial(annotate, *each, words) for name, each in sizes.items()}
        bench.compare(f"{words[0]} on the code", "MB/s", contenders)
        growth = bench.memory["all"] / bench.memory["a tenth"]
        bench.target("memory against a tenth", growth, at_most=1.25)


def main(bench):
    for section in duplicates, split, curve, copies, contamination, memory:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
