"""Unions of many members, and Megatron's files in place, each beside one cache of the same ids.

Sections: unions, in_place.
"""

import sys

import harness
from harness import GPT2, Sample
from loading import SHAPES, rate


def load(path, rows, length):
    """Every page is read from its file and checked, as on a corpus too large to keep in memory."""
    import tokenmill
    from tokenmill.cache.reading import paged_array

    paged_array.MEMORY_BYTES = 0
    loader = tokenmill.Loader(path, seq_len=length, global_batch_size=rows, epochs=None)
    return rate(loader, lambda batch: batch["input_ids"], seconds=1.0)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def members(bench, count):
    """A glob of the code's documents, cut into so many caches."""
    import numpy as np

    import tokenmill

    whole = tokenmill.open_cache(bench.cache("code"))
    folder = bench.work / f"members-{count}"
    for number, some in enumerate(np.array_split(np.arange(len(whole)), count)):
        out = folder / f"part-{number}"
        if not (out / "manifest.json").exists():
            tokenmill.copy_cache(whole.select(some), out, workers=1, progress=False)
    return folder / "part-*"


def compare_loading(bench, title, paths):
    """The second's speed over the first's, for each shape of batch."""
    for shape in SHAPES:
        first_rows = []

        def speed(path, shape=shape, first_rows=first_rows):
            value, row = bench.call(load, path, *shape, one_core=True).value
            first_rows.append(row)
            return value

        contenders = {name: lambda path=path: speed(path) for name, path in paths.items()}
        heading = "{}, {} rows of {:,}, every page new".format(title, *shape)
        usual, other = bench.compare(heading, "M tokens/s", contenders).values()
        bench.agree("their first row", *first_rows)
        bench.target(" over ".join(reversed(paths)), other / usual, at_least=0.8)


def unions(bench):
    one = bench.cache("code")
    compare_loading(bench, "A union", {"one cache": one, "100 members": members(bench, 100)})

    def first_batch(path):
        settings = "seq_len=2048, global_batch_size=32"
        code = f"import tokenmill; tokenmill.Loader({str(path)!r}, {settings})[0]"
        run = bench.command(sys.executable, "-c", code)
        return Sample(run.seconds, run.memory)

    paths = {"one cache": one, "1,000 members": members(bench, 1000)}
    contenders = {name: lambda path=path: first_batch(path) for name, path in paths.items()}
    found = bench.compare("A new process's first batch", "seconds", contenders)
    bench.target("seconds for 1,000 members", found["1,000 members"], at_most=2)


def in_place(bench):
    files = bench.scratch("megatron")
    bench.tokenmill("export", bench.cache("code"), "--format", "megatron", "--out", files / "code")
    flags = {"copied": [], "in place": ["--in-place"]}

    def imported(name):
        bench.scratch("home/sources")  # or the import would remember what it found in the files
        words = "--format", "megatron", "--tokenizer", GPT2, "--out", bench.scratch(name)
        run = bench.tokenmill("import", files, *words, *flags[name])
        return Sample(run.seconds, run.memory)

    title = f"Importing {megabytes(files):,.0f} MB of Megatron's files"
    bench.compare(title, "seconds", {name: lambda name=name: imported(name) for name in flags})
    added = megabytes(bench.work / "in place")
    print(f"- MB added in place, with the tokenizer: {added:.1f}")
    bench.target("per cent added to the disk", 100 * added / megabytes(files), at_most=1)

    compare_loading(bench, "Megatron's files", {name: bench.work / name for name in flags})
    for name in ("megatron", *flags):
        bench.scratch(name)


def main(bench):
    for section in (unions, in_place):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)
