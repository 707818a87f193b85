"""Checks that a built cache holds the reference's ids for every document of the prose corpus.

The expected ids come from the Hub's own tokenizer.json, run by `tokenizers` with its template, and
from two rules: a document ends in one end token, and text that spells a special token stays text.
A document may be left out only if its ids hold the unknown token.
`--only` takes any of gpt2, smollm2, bert and t5.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import harness

# Each tokenizer, and the end token to add where its template has none.
TOKENIZERS = {
    "gpt2": (harness.GPT2, "<|endoftext|>"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
    "bert": ("google-bert/bert-base-uncased", None),
    "t5": ("google-t5/t5-small", None),
}


def reference(name, end_token):
    """A function from texts to their expected ids, and the special tokens' ids by spelling."""
    import tokenizers
    from huggingface_hub import hf_hub_download

    spec = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    specials = {added["content"]: added["id"] for added in spec["added_tokens"] if added["special"]}
    end = [specials[end_token]] if end_token else []
    if isinstance(vocab := spec["model"]["vocab"], list):
        # A Unigram model would find special tokens in its own vocabulary. No word holds a space.
        for token, id_ in specials.items():
            vocab[id_][0] = f"{token} "
        spec["added_tokens"] = []
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    options = {}
    if hasattr(tokenizer, "compile"):
        encode_batch, options = tokenizer.compile().encode_batch, {"encode_special_tokens": True}
    else:
        encode_batch, tokenizer.encode_special_tokens = tokenizer.encode_batch_fast, True
    return lambda texts: [e.ids + end for e in encode_batch(texts, **options)], specials


def records(files):
    """Each record that has text, as ((file, line), text)."""
    for file in files:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (text := json.loads(line)["text"]).strip():
                    yield (file.name, number), text


def main(bench):
    import tokenmill

    print("| tokenizer | documents | tokens | spell a special token | left out | differ |")
    print("|---|--:|--:|--:|--:|--:|")
    failures = []
    for section, (name, end_token) in TOKENIZERS.items():
        if not bench.wants(section):
            continue
        cache = tokenmill.open_cache(bench.cache("prose", name))
        origins = map(cache.origin, range(len(cache)))
        indices = {(origin.file, origin.record): index for index, origin in enumerate(origins)}
        encode, specials = reference(name, end_token)
        (no_tokens,) = encode([""])
        unknown = specials.get("[UNK]", specials.get("<unk>"))
        source, spelled, left_out, wrong = records(bench.files("prose")), 0, 0, []
        while batch := list(islice(source, 512)):
            for (origin, text), ids in zip(batch, encode([text for _, text in batch]), strict=True):
                spelled += any(token in text for token in specials)
                if origin not in indices and unknown in ids:
                    left_out += 1
                elif ids != (
                    cache[indices.pop(origin)].tolist() if origin in indices else no_tokens
                ):
                    wrong.append(origin)
        wrong += indices  # documents that the source does not hold
        counts = len(cache), cache.num_tokens, spelled, left_out, len(wrong)
        print(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |")
        failures += [f"{name}: {file}, line {line}" for file, line in wrong[:5]]
    if failures:
        sys.exit("The ids differ in:\n" + "\n".join(failures))


if __name__ == "__main__":
    harness.run(main)
