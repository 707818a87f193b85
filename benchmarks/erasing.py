"""Erasing one document from the code cache, beside building that cache."""

import harness
from harness import GPT2, Sample


def main(bench):
    import tokenmill

    cache, erased = bench.work / "caches" / "code-erased", []

    def build():
        bench.scratch("caches/code-erased")
        run = bench.tokenmill("build", *bench.files("code"), "--out", cache, "--tokenizer", GPT2)
        return Sample(run.seconds, run.total_memory)

    def erase():
        # Each repetition takes a document of another shard.
        erased.append(len(tokenmill.open_cache(cache)) // (len(erased) + 2))
        run = bench.tokenmill("erase", cache, "--documents", erased[-1], "--yes")
        return Sample(run.seconds, run.total_memory)

    built = bench.compare("Building the code", "seconds", {"build": build}, repeats=1)
    fingerprint = tokenmill.open_cache(cache).fingerprint
    seconds = bench.compare("Erasing one document of it", "seconds", {"erase": erase})
    bench.target("erasing, against the build", seconds["erase"] / built["build"], at_most=0.1)
    after = tokenmill.open_cache(cache)
    bench.agree("the fingerprint", fingerprint, after.fingerprint)
    bench.agree(
        "the documents that are erased", set(erased) & set(after.erased.tolist()), set(erased)
    )


if __name__ == "__main__":
    harness.run(main)
