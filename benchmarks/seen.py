"""`tokenmill seen` on 50 million documents, from the command's start to the finished file."""

import harness
from harness import Sample
from views import DOCUMENTS, make_many

# The documents have two tokens, so a row of 4 holds as many as a row of 2,048 does of web text.
RUN = "--seq-len", 4, "--global-batch-size", 1000
STEPS_IN_AN_EPOCH = DOCUMENTS * 2 // 4000


def totals(file):
    """The rows and the tokens of a table."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file)
    batches = table.iter_batches(columns=["tokens"])
    return [table.metadata.num_rows, sum(int(each[0].to_numpy().sum()) for each in batches)]


def main(bench):
    path, out = bench.work / "caches" / "many", bench.work / "seen.parquet"
    path.parent.mkdir(exist_ok=True)
    bench.call(make_many, path)

    def seen(epochs, *flags):
        steps = int(epochs * STEPS_IN_AN_EPOCH)
        run = bench.tokenmill("seen", path, *RUN, "--steps", steps, *flags, "--out", out)
        bench.agree(
            "documents and tokens", bench.call(totals, out).value, [DOCUMENTS, steps * 4000]
        )
        return Sample(run.seconds, run.memory)

    contenders = {
        "one epoch": lambda: seen(1),
        "3.5 epochs, two attributes": lambda: seen(3.5, "--attributes", "score,language"),
    }
    found = bench.compare(f"Listing {DOCUMENTS:,} documents", "seconds", contenders, repeats=1)
    bench.target("seconds", max(found.values()), at_most=60)
    bench.target("MB", max(bench.memory.values()), at_most=1000)
    out.unlink()


if __name__ == "__main__":
    harness.run(main)
