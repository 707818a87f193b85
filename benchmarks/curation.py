"""Near-duplicates and contamination in the code, beside compiled peers.

Sections: duplicates, contamination, memory, sets.

The peers read the JSON Lines files, and tokenmill its cache. They are timed on a part of the files,
or they would take half an hour. `decontaminate` is run if Python 3.12 or later is on the PATH.
"""

import json
import os
import random
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import harness
from harness import CORES, GPT2, Sample

BANDS, ROWS, NGRAM, THRESHOLD = 14, 8, 5, 0.75
PEER_BYTES = 2**26  # of the code, for each core
PLANTED, UNPLANTED = 1000, 50_000
BATCH = 256  # documents that a peer is given at a time
os.environ["DO_NOT_TRACK"] = "1"  # or daft reports that it was imported


def texts_of(files, loads=json.loads):
    for file in files:
        with open(file, "rb") as lines:
            yield from (loads(line)["text"] for line in lines)


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8") as out:
        out.writelines(json.dumps(record) + "\n" for record in records)
    return path


def marked(cache, folder, name):
    import tokenmill

    return tokenmill.open_cache(cache, attributes_dir=folder).attributes(name)[name].to_numpy()


def annotate(bench, cache, *words):
    """Run the whole command as a user installs it. Return the run and its attributes' folder."""
    folder = bench.scratch("attributes")
    words = "annotate", cache, *words, "--attributes-dir", folder
    return bench.tokenmill(*words, python=bench.peer("fresh")), folder


def peers_part(bench):
    """A folder with a file for each core, of about equal sizes, and their MB."""
    folder, files = bench.scratch("part"), bench.files("code")
    folder.mkdir()
    for number in range(CORES):
        with open(files[number % len(files)], "rb") as lines:
            (folder / f"{number}.jsonl").write_bytes(b"".join(lines.readlines(PEER_BYTES)))
    return folder, sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def count_duplicates(signatures):
    """The rest of a peer's job. A match is checked by its signatures, not by its text."""
    import numpy as np

    signatures, first_with_band, count = np.concatenate(signatures), {}, 0
    for number, signature in enumerate(signatures):
        bands = list(enumerate(map(bytes, signature.reshape(BANDS, ROWS))))
        others = {first_with_band[band] for band in bands if band in first_with_band}
        if any((signatures[other] == signature).mean() >= THRESHOLD for other in others):
            count += 1
        else:
            for band in bands:
                first_with_band.setdefault(band, number)
    return count


def batches_of(file):
    import orjson

    texts = texts_of([file], orjson.loads)
    while batch := list(islice(texts, BATCH)):
        yield batch


def in_processes(signatures_of, folder):
    os.environ["RAYON_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(CORES) as pool:
        files = [entry.path for entry in os.scandir(folder)]
        return count_duplicates([each for own in pool.map(signatures_of, files) for each in own])


def with_daft(folder):
    import daft
    from daft.functions import minhash, normalize

    text = normalize(daft.col("text"), remove_punct=True, lowercase=True, white_space=True)
    hashes = minhash(text, num_hashes=BANDS * ROWS, ngram_size=NGRAM, hash_function="xxhash3_64")
    column = daft.read_json(f"{folder}/*.jsonl").select(hashes).to_arrow().column(0)
    values = column.combine_chunks().flatten().to_numpy()
    return count_duplicates([values.reshape(-1, BANDS * ROWS)])


def rensa_signatures(file):
    """It makes no n-grams. Combining the words' hashes is faster than joining the words."""
    import numpy as np
    from rensa import RMinHash

    letters = bytes(c if chr(c).isalnum() or c > 127 else 32 for c in range(256)).lower()
    found = []
    for batch in batches_of(file):
        shingles = []
        for text in batch:
            words = text.encode(errors="ignore").translate(letters).split()
            words += [b""] * (NGRAM - len(words))
            hashes = np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64)
            own = hashes[NGRAM - 1 :].copy()
            for back in range(1, NGRAM):
                own *= np.uint64(0x9E3779B97F4A7C15)
                own += hashes[NGRAM - 1 - back : -back]
            shingles.append(own)
        offsets = np.cumsum([0, *map(len, shingles)]).astype(np.uint64)
        flat = np.concatenate(shingles)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(flat, offsets, BANDS * ROWS, 0)
        found.append(np.array(matrix.to_rows(), np.uint32))
    return found


def with_rensa(folder):
    return in_processes(rensa_signatures, folder)


def dupekit_signatures(file):
    """Its n-grams are of characters, and 25 of those are about five words."""
    import pyarrow as pa
    from dupekit import Transformation, transform

    steps = [
        Transformation.CleanText("text", "clean"),
        Transformation.MinHash("clean", "hashes", BANDS * ROWS, 25, 0),
    ]
    columns = (transform(pa.record_batch({"text": b}), steps)["hashes"] for b in batches_of(file))
    return [column.flatten().to_numpy().reshape(-1, BANDS * ROWS) for column in columns]


def with_dupekit(folder):
    return in_processes(dupekit_signatures, folder)


def duplicates(bench):
    cache, size, python = bench.cache("code"), bench.megabytes("code"), bench.peer("minhash")
    (part, part_size), found = peers_part(bench), {}

    def ours():
        run, folder = annotate(bench, cache, "near-duplicates")
        counts.append(int(marked(cache, folder, "duplicate").sum()))
        return Sample(size / run.seconds, run.total_memory)

    def theirs(name, function):
        run = bench.call(function, part, python=python)
        found[name] = run.value
        return Sample(part_size / run.seconds, run.total_memory)

    annotate(bench, bench.cache("prose"), "near-duplicates")  # compiles, if that is needed
    peers, counts = {"daft": with_daft, "rensa": with_rensa, "marin-dupekit": with_dupekit}, []
    contenders = bench.beside_release("tokenmill", ours)
    contenders |= {name: partial(theirs, name, function) for name, function in peers.items()}
    speeds = bench.compare(f"Near-duplicates in {size:,.0f} MB of code", "MB/s", contenders)
    # A release that checks no match marks more.
    print(f"- duplicates, run by run: {counts}; in the peers' {part_size:,.0f} MB: {found}")
    bench.against_release(speeds, "tokenmill", at_least=2.5)
    best = max(speeds[name] for name in peers)
    bench.target("against the best peer", speeds["tokenmill"] / best, at_least=2)


def questions(bench, count=PLANTED + UNPLANTED):
    """Questions of real words in random order, which no real text holds, and a file of them."""
    chance = random.Random(0)
    words = re.findall(r"\b[a-z]{2,}\b", " ".join(islice(texts_of(bench.files("prose")), 500)))
    items = [" ".join(chance.choices(words, k=chance.randint(8, 40))) + "?" for _ in range(count)]
    records = (  # decontaminate needs all these fields
        {"eval_key": "quiz", "split": "test", "eval_instance_index": n, "doc_id": n, "question": q}
        for n, q in enumerate(items)
    )
    return items, write_records(bench.scratch("sets") / "quiz.jsonl", records)


def with_decontaminate(folder, sets, reports):
    import decon

    decon.detect(decon.Config(folder, sets, reports, worker_threads=CORES))


def contamination(bench):
    items, sets = questions(bench)
    words = "contamination", sets, "--fields", "question"
    texts, chance = list(texts_of(bench.files("prose")[:1])), random.Random(1)
    places = chance.sample(range(len(texts)), min(PLANTED, len(texts)))
    for place, item in zip(places, items, strict=False):
        spaced = re.sub(" ", lambda _: chance.choice([" ", "  ", "\n", ", ", ""]), item)
        texts[place] += f"\n{spaced.upper()}"
    source = write_records(bench.work / "planted.jsonl", ({"text": text} for text in texts))
    bench.tokenmill("build", source, "--out", planted := bench.scratch(), "--tokenizer", GPT2)
    found = marked(planted, annotate(bench, planted, *words)[1], "contaminated").nonzero()[0]
    bench.agree("the documents that were planted and found", sorted(places), found.tolist())

    cache, size, (part, part_size) = bench.cache("code"), bench.megabytes("code"), peers_part(bench)

    def ours():
        run, _ = annotate(bench, cache, *words)
        return Sample(size / run.seconds, run.total_memory)

    def theirs(python):
        """Its start does not grow with the corpus, so it is timed alone and counted once."""
        tiny = write_records(bench.scratch("tiny") / "one.jsonl", [{"text": "One line."}]).parent
        start, run = (
            bench.call(with_decontaminate, each, sets.parent, bench.scratch(), python=python)
            for each in (tiny, part)
        )
        seconds = start.seconds + (run.seconds - start.seconds) * size / part_size
        return Sample(size / seconds, run.total_memory)

    contenders = bench.beside_release("tokenmill", ours)
    if newer := harness.newer_python():
        contenders["decontaminate"] = partial(theirs, bench.peer("decontaminate", newer))
    speeds = bench.compare(f"Finding {len(items):,} questions in the code", "MB/s", contenders)
    bench.against_release(speeds, "tokenmill", at_least=3)
    if newer:
        ratio = speeds["tokenmill"] / speeds["decontaminate"]
        bench.target("against decontaminate", ratio, at_least=1)
    else:
        print("- decontaminate was not run: it needs Python 3.12")


def memory(bench):
    import tokenmill

    code, tenth = bench.cache("code"), bench.work / "caches" / "code-tenth"
    cap = ["--max-tokens", tokenmill.open_cache(code).num_tokens // 10, "--overwrite"]
    bench.tokenmill("build", *bench.files("code"), "--out", tenth, "--tokenizer", GPT2, *cap)

    def peak(cache, words):
        return annotate(bench, cache, *words)[0].total_memory

    sets = questions(bench)[1]
    for words in ["near-duplicates"], ["contamination", sets, "--fields", "question"]:
        contenders = {"a tenth": partial(peak, tenth, words), "all": partial(peak, code, words)}
        peaks = bench.compare(f"Memory of {words[0]} on the code", "MB", contenders, repeats=1)
        bench.target("memory against a tenth", peaks["all"] / peaks["a tenth"], at_most=1.25)


def sets(bench):
    """What larger evaluation sets add to the largest process, which makes their index."""
    cache, peaks, characters = bench.cache("prose"), [], []
    for count in 10_000, 210_000:
        items, file = questions(bench, count)
        characters.append(sum(map(len, items)))
        peaks.append(annotate(bench, cache, "contamination", file, "--fields", "question")[0])
    growth = (peaks[1].memory - peaks[0].memory) * 1e6 / (characters[1] - characters[0])
    print(f"- bytes for each character of the sets, while they are indexed: {growth:.1f}")


def main(bench):
    for section in duplicates, contamination, memory, sets:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
