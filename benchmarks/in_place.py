"""Megatron's files in place, beside a cache that copies them: the import, the disk and loading."""

import harness
from harness import GPT2, Sample
from loading import SHAPES, rate


def load(path, rows, length):
    """Every page is read from its file and checked, as on a corpus too large to keep in memory."""
    import tokenmill
    from tokenmill.cache import paged_array

    paged_array.MEMORY_BYTES = 0
    loader = tokenmill.Loader(path, seq_len=length, global_batch_size=rows, epochs=None)
    return rate(loader, lambda batch: batch["input_ids"], seconds=1.0)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main(bench):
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

    for shape in SHAPES:
        first_rows = []

        def speed(name, shape=shape, first_rows=first_rows):
            value, row = bench.call(load, bench.work / name, *shape, one_core=True).value
            first_rows.append(row)
            return value

        contenders = {name: lambda name=name: speed(name) for name in flags}
        title = "Megatron's files, {} rows of {:,}, every page new".format(*shape)
        speeds = bench.compare(title, "M tokens/s", contenders)
        bench.agree("their first row", *first_rows)
        bench.target("in place over copied", speeds["in place"] / speeds["copied"], at_least=0.8)
    for name in ("megatron", *flags):
        bench.scratch(name)


if __name__ == "__main__":
    harness.run(main)
