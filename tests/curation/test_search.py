import io
import json
import pickle
import warnings
from collections import Counter

import numpy as np
import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build
from support.caches import cache_of, sentences
from support.seeing import HOSTILE_TEXTS, command, hostile_recipe, recipe, text_cache
from support.tokenizers import AWKWARD

import tokenmill
from tokenmill import TokenmillError, search
from tokenmill.cache.cache import open_dataset
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.jobs import reading
from tokenmill.prepare.search import search as searching

_random = np.random.RandomState(0)
_PARTS = [*AWKWARD, " the", " mill", "stone", "ing", " don't", " , ", "<|end|>", "</s>", "[SEP]"]
TEXTS = [f"x{''.join(_PARTS[i] for i in _random.choice(len(_PARTS), n))}" for n in range(90)]
TEXTS += ["a" * 90, " leading", "the mill " * 20]
KINDS = [
    *("bytes", "tiktoken", "sentencepiece", "byte fallback"),
    *("openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"),
]


def ranks():
    """Tokens of up to nine bytes, cut from the text with no regard for its characters."""
    data, random = "".join(TEXTS).encode(), np.random.RandomState(0)
    places = random.randint(len(data), size=400)
    longer = {data[at : at + size] for at in places for size in range(2, 2 + at % 9)}
    return [bytes([byte]) for byte in range(256)] + sorted(longer - {data[-1:]}, key=sorted_key)


def sorted_key(token):
    return len(token), token


def tokenizer_of(kind):
    if kind == "tiktoken":
        table = {token: rank for rank, token in enumerate(ranks())}
        special = {"<|endoftext|>": len(table), "<|end|>": len(table) + 1}
        return tiktoken.Encoding(
            "t", pat_str=r"[\s\S]+", mergeable_ranks=table, special_tokens=special
        )
    if kind == "sentencepiece":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences(200)),
            model_writer=(model := io.BytesIO()),
            minloglevel=2,
            model_type="bpe",
            byte_fallback=True,
            vocab_size=350,
        )
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    if kind == "byte fallback":  # as Llama 2's tokenizer.json
        pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁themil", "▁t", "he"]
        vocab = {piece: id_ for id_, piece in enumerate(pieces)}
        model = tokenizers.models.BPE(vocab, [("▁", "t"), ("h", "e")], byte_fallback=True)
        theirs, steps = tokenizers.Tokenizer(model), tokenizers.decoders
        theirs.add_special_tokens(["</s>"])
        theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
        theirs.decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
        )
        return theirs
    return kind


@pytest.fixture(scope="module", params=KINDS)
def decoded(request, tmp_path_factory, hub):
    """A cache, and each document's text as its tokenizer's library decodes it."""
    tokenizer = hub(request.param) if "/" in request.param else tokenizer_of(request.param)
    out = tmp_path_factory.mktemp("search") / "cache"
    eos = "</s>" if request.param == "byte fallback" else None
    with warnings.catch_warnings(action="ignore"):  # T5 knows too little of a few texts
        cache = build(TEXTS, out, tokenizer=tokenizer, eos=eos, allow_special=True, on_error="skip")
    assert len(cache) > 80
    ids = open_dataset(cache).vocabulary
    return cache, [cache.decode(d[len(ids.before) : len(d) - len(ids.after)]) for d in cache]


def places(text, phrase):
    return [at for at in range(len(text)) if text.startswith(phrase, at)]


def part_of(data, texts):
    text = data.draw(st.sampled_from([text for text in texts if text]))
    start = data.draw(st.integers(0, len(text) - 1))
    return text[start : start + data.draw(st.sampled_from([1, 2, 3, 5, 8, 13, 30, 31, 32, 70]))]


def test_whole_batches_decode_as_the_library_does(decoded):
    cache, texts = decoded
    reader = open_dataset(cache)
    assert decode(reader, reader.store.documents(0, len(cache))).strings() == texts


@given(data=st.data())
def test_hits_equal_a_scan_of_the_decoded_text(decoded, data):
    cache, texts = decoded
    phrase = part_of(data, texts) + data.draw(st.sampled_from(["", "", "", "a", " "]))
    expected = [number for number, text in enumerate(texts) for _ in places(text, phrase)]
    try:
        hits = search(cache, phrase)
    except TokenmillError as error:
        assert "cannot show which documents" in str(error)
        hits = []
    if searching._forms(phrase.encode(), open_dataset(cache).tokenizer)[0][1:]:
        assert Counter(hit.document for hit in hits) >= Counter(expected)  # and the other form's
        return
    assert [hit.document for hit in hits] == expected
    for document, start, length in hits[:: len(hits) // 10 + 1]:
        assert 0 < length <= len(phrase.encode()) + 2
        assert phrase.strip() in cache.decode(cache[document][start : start + length])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    cache = build(
        TEXTS, tmp_path_factory.mktemp("uneven") / "c", tokenizer=tokenizer_of("tiktoken")
    )
    table = ranks()
    pieces = [[table[id_] for id_ in document[:-1]] for document in cache]
    assert any(len(p) > 1 and b"\x80" <= p < b"\xc0" for own in pieces for p in own)
    return cache, pieces


@pytest.mark.parametrize("block", [7, 2**20])
@given(data=st.data())
def test_ranges_are_exact_for_phrases_that_end_inside_characters(uneven, monkeypatch, block, data):
    monkeypatch.setattr(reading, "BATCH_TOKENS", block * 40)
    monkeypatch.setattr(searching, "_UNIT_TOKENS", block * 130)
    cache, pieces = uneven
    phrase, expected = part_of(data, [b"".join(own) for own in pieces]), []
    for number, own in enumerate(pieces):
        token_of = [token for token, piece in enumerate(own) for _ in piece]
        for at in places(b"".join(own), phrase):
            first, last = token_of[at], token_of[at + len(phrase) - 1]
            expected.append((number, first, last - first + 1))
    assert search(cache, phrase) == expected


def test_no_hit_spans_two_documents_or_an_end_token(tmp_path):
    cache = build(["one end", "ing two"], tmp_path / "c")
    assert search(cache, "ending") == search(cache, cache.decode([cache.eos_id])) == []


def test_views_workers_and_limits_give_the_same_hits(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_UNIT_TOKENS", 3000)
    texts = sentences(400)
    cache = build(texts, tmp_path / "c", shard_bytes=2000)
    lead = int(cache[0][0] != ord("0"))
    expected = [
        (n, lead + at, 9)
        for n, text in enumerate(texts)
        for at in places(text.encode(), b"mill mill")
    ]
    assert len(expected) > 20
    assert search(tmp_path / "c", "mill mill", workers=2) == expected
    view = cache.where("document % 3 > 0").repeat("CASE WHEN document < 50 THEN 9 ELSE 2 END")
    held = [hit for hit in expected if hit[0] % 3]
    assert search(view, "mill mill") == held
    for limit in 1, 7, len(held) - 1:
        assert search(view, "mill mill", limit=limit) == held[:limit]
        assert search(cache, "mill mill", limit=limit, workers=1 + (limit == 7)) == expected[:limit]
    assert search(cache.where("false"), "mill") == []


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", "truncate"])
def test_find_names_the_rows_that_hold_a_hit_and_exclude_removes_them(tmp_path, packing):
    texts = [f"{text} QQQQ {text}" if n % 9 == 0 else text for n, text in enumerate(sentences(60))]
    cache = build(texts, tmp_path / "c")
    settings = {"seq_len": 48, "global_batch_size": 2, "packing": packing, "epochs": 2}
    loader, hits = tokenmill.Loader(cache, **settings, layout="shifted"), search(cache, "QQQQ")

    def rows_with_it(loader):
        return {
            (step, row)
            for step, batch in enumerate(loader)
            for key in ("inputs", "targets")
            for row in np.flatnonzero((batch[key] == ord("Q")).any(axis=1))
        }

    found = {use for d, start, length in hits for use in loader.find(d, start=start, length=length)}
    assert found == rows_with_it(loader) != set()
    if packing != "truncate":
        assert len(found) < len({use for hit in hits for use in loader.find(hit.document)})
    transforms = [tokenmill.Exclude(hits)]
    assert not rows_with_it(
        tokenmill.Loader(cache, **settings, layout="shifted", transforms=transforms)
    )


WRITTEN = ["Ask Jane Doe's café (e-mail: jd@x.org)\nor call", "Other  text, also by Jane Doe", "Al"]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_what_a_document_said_is_found_though_the_tokenizer_changed_it(tmp_path, hub, name):
    cache = build(WRITTEN, tmp_path / "c", tokenizer=hub(name))
    phrases = "Jane Doe", "ane Do", "Doe's café", "(e-mail: jd@x.org)\nor", "Other  text", " Al "
    for phrase in phrases:
        expected = [number for number, text in enumerate(WRITTEN) if phrase in text]
        assert [hit.document for hit in search(cache, phrase)] == expected, phrase
    assert search(cache, b"Jane Doe") == search(cache, "Jane\nDoe") == search(cache, "Jane Doe")
    assert search(cache, "John Doe") == []


def test_a_phrase_that_the_tokenizer_cannot_spell_is_refused(tmp_path, hub):
    texts = ["The mill of 张伟 stands by the river.", "The barn of 李娜 stands on the hill."]
    cache = build(texts, tmp_path / "c", tokenizer=hub("google-t5/t5-small"))
    for phrase in "张伟", "mill of 张伟", "\n":
        with pytest.raises(TokenmillError, match="cannot show which documents had the phrase"):
            search(cache, phrase)
    assert [hit.document for hit in search(cache, "of <unk>")] == [0, 1]
    assert search(cache, "shed of <unk>") == []


def test_a_path_is_searched_in_every_split(tmp_path):
    files = {"train.jsonl": ["plain", "a needle"], "test.jsonl": ["needle and secret"]}
    cache, path = text_cache(tmp_path / "c", files), tmp_path / "c"

    def found(*given, **options):
        hits = pickle.loads(pickle.dumps(search(*given, **options)))
        return [(hit.split, *hit) for hit in hits]

    both = [("train", 1, 2, 6), ("test", 0, 0, 6)]
    assert found(path, "needle") == found(path, "needle", limit=2, workers=2) == both
    assert found(path, "needle", limit=1) == found(cache, "needle") == both[:1]
    assert found(path, "needle", split="test") == both[1:]

    printed = command("search", path, "secret", "--seq-len", 4, "--global-batch-size", 1)
    assert "test document 0  test.jsonl, record 1" in printed
    assert "1 hit in 1 document. The run uses none of them." in printed
    hits = json.loads(command("search", path, "needle", "--json"))["hits"]
    assert [(hit["split"], hit["document"]) for hit in hits] == [each[:2] for each in both]
    run = recipe(tmp_path / "run.toml", data="c", seq_len=4, global_batch_size=1)
    for narrowed in [run], [path, "--split", "train"], [path, "--where", "tokens > 0"]:
        printed = command("search", *narrowed, "secret")
        assert printed.startswith("No hits.\nSplits that were not searched: 'test'.")


def test_refusals(tmp_path):
    cache = build(["some words"], tmp_path / "c")
    for phrase in "", None, ["a"], "\ud800":
        with pytest.raises(TokenmillError, match="The phrase"):
            search(cache, phrase)
    with pytest.raises(TokenmillError, match="limit must be"):
        search(cache, "a", limit=0)
    with pytest.raises(TokenmillError, match="holds only ids"):
        search(cache_of(tmp_path / "ids", [[1, 2]]), "a")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("run"), sentences(40)
    text_cache(folder / "web", {"a.jsonl": texts, "b.jsonl": ["none", "水车 a needle here 水车"]})
    text_cache(folder / "code", {"c.jsonl": [*texts, "needle and needle"]})
    sources = {"web": "web", "code": "code"}
    return recipe(folder / "run.toml", seq_len=8, global_batch_size=16, steps=150, sources=sources)


def test_the_command_gives_each_hit_its_file_record_and_steps(run):
    found = json.loads(command("search", run, "needle", "--json"))
    assert [(hit["source"], hit["file"], hit["record"]) for hit in found["hits"]] == [
        *[("web", "b.jsonl", 2), ("code", "c.jsonl", 41), ("code", "c.jsonl", 41)]
    ]
    batches = [batch["input_ids"] for batch in tokenmill.load_recipe(run)]
    rows = {
        (step, row): bytes(ids[ids < 256].tolist())
        for step, batch in enumerate(batches)
        for row, ids in enumerate(batch)
    }
    uses = [use for hit in found["hits"] for use in hit["uses"]]
    whole = {(use["step"], use["row"]) for use in uses if use["whole"]}
    assert whole == {place for place, text in rows.items() if b"needle" in text} != set()
    assert len(whole) < len(uses)

    printed = command("search", run, "needle", "--source", "web", "--context", 8)
    assert "web document 41  b.jsonl, record 2" in printed
    assert "│ 车 a ⟦needle⟧ here \n" in printed
    assert all(
        f"step {use['step']} row {use['row']}" in printed for use in found["hits"][0]["uses"]
    )
    assert "1 hit in 1 document. The run has them in" in printed


def test_the_command_says_what_it_leaves_out(run, tmp_path):
    assert "There are more: raise --limit" in command("search", run, "needle", "--limit", 2)
    assert not json.loads(command("search", run, "needle", "--limit", 2, "--json"))["complete"]
    assert "add --before STEP" in command("search", run.parent / "web", "needle", *ENDLESS)
    assert command("search", run, "haystack") == "No hits.\n"
    (tmp_path / "state.json").write_text(json.dumps(tokenmill.load_recipe(run).state_dict()))
    early = command("search", run, "needle", "--state", tmp_path / "state.json")
    assert "The run uses none of them before step 0." in early
    with pytest.raises(TokenmillError, match="is empty"):
        command("search", run.parent / "web", "needle", "--where", "tokens < 0")
    with pytest.raises(TokenmillError, match="There is no source 'wbe'"):
        command("search", run, "needle", "--source", "wbe")


ENDLESS = "--seq-len", 8, "--global-batch-size", 2, "--epochs", "inf"


def test_stages_with_different_caches_keep_their_own_steps(run):
    stages = "".join(f'[[stages]]\ndata = "{name}"\nsteps = 90\n' for name in ("web", "code"))
    (path := run.with_name("stages.toml")).write_text(f"seq_len=64\nglobal_batch_size=2\n{stages}")
    for hit in json.loads(command("search", path, "39 ", "--json"))["hits"]:
        assert {use["step"] < 90 for use in hit["uses"]} == {hit["file"] == "a.jsonl"}


def test_users_text_stays_text(tmp_path):
    printed = command("search", hostile_recipe(tmp_path), HOSTILE_TEXTS[5][:8], "--context", 99)
    assert "1 hit" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "clean", ["lowercase", "nfkd", "ascii", "remove-whitespace", ["strip-accents", "lowercase"]]
)
def test_what_cleaning_loses_does_not_count(tmp_path, clean):
    cache = build(["No one.", "Ask Renée Doe today."], tmp_path / "cache", clean=clean)
    assert [hit.document for hit in search(cache, " Renée Doe")] == [1]
    assert not search(cache, "Renée Roe")


def test_a_phrase_that_cleaning_mostly_deletes(tmp_path):
    cache = build(["a 水车水车", "a mill"], tmp_path / "cache", clean="ascii")
    with pytest.raises(TokenmillError, match="cleaning turns"):
        search(cache, "a 水车水车")
