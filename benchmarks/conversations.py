"""Building conversations, and loading rows that have a loss mask.

Sections: building, loading. The conversations are the prose, cut into turns. The variable
CHAT_TOKENIZER names another tokenizer, with its template.
"""

import json
import os
import random
import re
import sys
import time

import harness
from harness import CORES, Sample

TOKENIZER = os.environ.get("CHAT_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")


def make_conversations(bench, megabytes):
    """One to four exchanges each, of about 200 characters asked and 800 answered."""
    folder, draw = bench.scratch("conversations"), random.Random(0)
    folder.mkdir()
    files = bench.files("prose")
    for file in files:
        lines = file.read_text().split("\n")[:-1]
        text = "\n".join(json.loads(line)["text"] for line in lines)
        text = re.sub(r"<(?=[\w|]+>)", "< ", text)  # transformers would read special tokens
        start, stop = 0, min(len(text) - 10_000, megabytes * 10**6 // len(files))
        with open(folder / file.name, "w") as out:
            while start < stop:
                messages = []
                for role, most in [("user", 400), ("assistant", 1600)] * draw.randint(1, 4):
                    said = text[start : (start := start + draw.randint(10, most))]
                    messages.append({"role": role, "content": said.strip() or "..."})
                print(json.dumps({"messages": messages}), file=out)
    return folder


def with_datasets(files, tokenizer, out):
    """Ids only: with most stock templates, transformers gives no mask."""
    import datasets
    import pyarrow.compute
    import transformers

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    engine = transformers.AutoTokenizer.from_pretrained(tokenizer)

    def encode(batch):
        return {"ids": engine.apply_chat_template(batch["messages"])["input_ids"]}

    data = datasets.Dataset.from_json(files, cache_dir=out)
    data = data.map(encode, batched=True, num_proc=CORES, remove_columns=data.column_names)
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(data.data["ids"])).as_py()


def load(cache, packing):
    import tokenmill

    steps, shape = 3000, {"seq_len": 2048, "global_batch_size": 32}
    batches = iter(tokenmill.Loader(cache, packing=packing, steps=2 * steps, **shape))
    for _ in range(steps):
        next(batches)
    started = time.perf_counter()
    tokens = sum(batch["input_ids"].size for batch in batches)
    return tokens / (time.perf_counter() - started) / 1e6


def main(bench):
    import tokenmill

    source = make_conversations(bench, megabytes=50)
    files, tokens = sorted(source.iterdir()), []
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    # Everyone loads the tokenizer from disk, so that no one waits for the Hub.
    chat = {"messages_field": "messages", "progress": False}
    masked, plain = bench.scratch("masked"), bench.scratch("plain")
    tokenmill.build(source, masked, tokenizer=TOKENIZER, **chat)
    tokenizer = masked / "tokenizer"

    def ours():
        flags = "--tokenizer", tokenizer, "--messages-field", "messages"
        run = bench.tokenmill("build", source, "--out", (out := bench.scratch()), *flags)
        tokens.append(tokenmill.open_cache(out).num_tokens)
        return Sample(megabytes / run.seconds, run.total_memory)

    def theirs():
        run = bench.call(with_datasets, files, tokenizer, bench.scratch(), python=sys.executable)
        tokens.append(run.value)
        return Sample(megabytes / run.seconds, run.total_memory)

    if bench.wants("building"):
        title = f"Building {megabytes:.0f} MB of conversations"
        speeds = bench.compare(title, "MB/s", {"tokenmill": ours, "datasets": theirs})
        bench.agree("their number of tokens", *tokens)
        bench.target("against datasets", speeds["tokenmill"] / speeds["datasets"], at_least=5)

    if bench.wants("loading"):
        tokenmill.build(source, plain, tokenizer=tokenizer, loss_on="all", **chat)
        for packing in ("concat", "best_fit"):
            contenders = {
                name: lambda c=cache, p=packing: bench.call(load, c, p, one_core=True).value
                for name, cache in {"plain": plain, "masked": masked}.items()
            }
            title = f"Loading conversations by {packing}, 32 rows of 2,048"
            speeds = bench.compare(title, "M tokens/s", contenders)
            bench.target("masked against plain", speeds["masked"] / speeds["plain"], at_least=1 / 9)


if __name__ == "__main__":
    harness.run(main)
