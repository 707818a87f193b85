"""Switching a cache to another tokenizer, beside a build from the raw text.

Sections: code, prose.
"""

import harness
from harness import Sample

NEW_TOKENIZER = "FacebookAI/roberta-base"


def switch(bench, corpus):
    import tokenmill

    old, megabytes, fingerprints = bench.cache(corpus), bench.megabytes(corpus), []

    def build(*sources):
        out = bench.scratch()
        run = bench.tokenmill("build", *sources, "--out", out, "--tokenizer", NEW_TOKENIZER)
        fingerprints.append(tokenmill.open_cache(out).fingerprint)
        return Sample(megabytes / run.seconds, run.total_memory)

    build(old, "--where", "document < 10")  # so that compiling the kernels is not timed
    fingerprints.clear()
    contenders = {
        "from the raw text": lambda: build(*bench.files(corpus)),
        "from a cache": lambda: build(old),
    }
    speeds = bench.compare(f"Switching the {corpus} from GPT-2 to RoBERTa", "MB/s", contenders)
    bench.agree("their fingerprints", *fingerprints)
    ratio = speeds["from a cache"] / speeds["from the raw text"]
    bench.target(f"the {corpus} from a cache, against the raw text", ratio, at_least=0.7)


def main(bench):
    for corpus in "code", "prose":
        if bench.wants(corpus):
            switch(bench, corpus)


if __name__ == "__main__":
    harness.run(main)
