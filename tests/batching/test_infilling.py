"""FillInTheMiddle, against a slow reader that undoes it."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import conversations
from support.caches import cache_of, sentences, write_jsonl
from support.conversations import assistant, user

import tokenmill
from tokenmill import FillInTheMiddle, Loader, Mixture, Source, Stage, TokenmillError

BOS, EOS, PAD, PRE, MID, SUF, FIRST = range(7)
IDS = {"prefix": PRE, "middle": MID, "suffix": SUF}
NAMED = {"prefix": "<bos>", "middle": "<mask>", "suffix": "<pad>"}  # those that `bytes` can spare


def numbered(path, lengths, masked=False):
    """Documents in which no token of text comes twice. A mask scores the even ones."""
    ends = FIRST + np.cumsum([0, *lengths])
    documents = [np.array([BOS, *range(a, b), EOS]) for a, b in pairwise(ends)]
    masks = [document % 2 == 0 for document in documents] if masked else None
    ids = {"before": (BOS,), "after": (EOS,), "eos_id": EOS, "pad_id": PAD}
    return cache_of(path, documents, masks=masks, **ids)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("fim"), np.random.RandomState(0).randint(1, 90, 500))


def segments(batch):
    for ids, positions in zip(batch["input_ids"], batch["position_ids"], strict=True):
        yield [part.tolist() for part in np.split(ids, np.flatnonzero(positions == 0)[1:])]


def undone(piece, pre=PRE, mid=MID, suf=SUF, eos=EOS):
    if pre not in piece:
        return piece
    end = len(piece) - (piece[-1] == eos)
    p, s, m = map(piece.index, (pre, suf, mid))
    assert p < s < m
    assert piece[:p] in ([], [BOS])
    assert eos not in piece[:end]
    return piece[:p] + piece[p + 1 : s] + piece[m + 1 : end] + piece[s + 1 : m] + piece[end:]


def text_of(batches):
    return [i for batch in batches for i in batch["input_ids"].ravel().tolist() if i >= FIRST]


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=12),
    seq_len=st.integers(6, 24),
    rate=st.sampled_from([0, 0.5, 1]),
)
def test_undoing_an_epoch_gives_every_token_once(tmp_path_factory, lengths, seq_len, rate):
    cache = numbered(tmp_path_factory.mktemp("undo") / "c", lengths)
    packing = FillInTheMiddle(rate=rate, **IDS)
    loader = Loader(cache, seq_len=seq_len, global_batch_size=3, packing=packing, drop_last=False)
    pieces, real = [], 0
    for step, batch in enumerate(loader):
        real += int((batch["input_ids"] != PAD).sum())
        for row, traced in zip(segments(batch), loader.trace(step), strict=True):
            stored = [cache[p.document][p.start : p.start + p.length].tolist() for p in traced]
            assert [undone(part) for part in row if part[0] != PAD] == stored
            pieces += [(p.document, p.start, ids) for p, ids in zip(traced, stored, strict=True)]
    assert [i for *_, ids in sorted(pieces) for i in ids] == np.concatenate(list(cache)).tolist()
    counts = loader.counts()
    assert (counts.tokens, counts.discarded_tokens) == (real, 0)
    assert counts.added_tokens == real - cache.num_tokens


def test_shares_of_orders_and_parts(cache):
    packing = FillInTheMiddle(rate=0.7, spm_rate=0.25, **IDS)
    loader = Loader(cache, seq_len=64, global_batch_size=8, packing=packing, epochs=4)
    pieces = [part for batch in loader for row in segments(batch) for part in row]
    pieces = [part for part in pieces if part[0] != PAD and len(part) > 2]
    infilled = [part for part in pieces if PRE in part]
    assert len(infilled) / len(pieces) == pytest.approx(0.7, abs=0.05)
    long = [part for part in infilled if len(part) == 64]
    early = np.array([part.index(SUF) - part.index(PRE) - 1 for part in long])
    assert (early == 0).mean() == pytest.approx(0.25 + 0.75 * 2 / 61, abs=0.06)
    suffixes = [part.index(MID) - part.index(SUF) - 1 for part in long]
    assert np.mean(suffixes) == pytest.approx(20, abs=2) == early[early > 0].mean()


def test_cuts_are_new_in_each_epoch_and_the_same_on_any_ranks(cache):
    options = {"seq_len": 64, "global_batch_size": 4, "shuffle": False, "steps": 1000}
    loader = Loader(cache, packing=FillInTheMiddle(rate=1, **IDS), **options)
    rows = np.concatenate([batch["input_ids"] for batch in loader])
    first, second = rows[: (size := loader.counts().rows)], rows[size : 2 * size]
    assert (np.sort(first) == np.sort(second)).all()
    assert (first != second).any(axis=1).mean() > 0.95
    halves = [loader.for_rank(rank, 2)[57]["input_ids"] for rank in range(2)]
    assert (np.concatenate(halves) == rows[228:232]).all()


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
def test_masks_and_origins_move_with_their_tokens(tmp_path, cache, layout):
    masked, seen = numbered(tmp_path, range(1, 60), masked=True), []

    def check(rows):
        for name, data in (("code", masked), ("web", cache)):
            here = (rows.sources == name) & (rows.offsets >= 0)
            found = zip(rows.documents[here], rows.offsets[here], strict=True)
            assert [data[d][o] for d, o in found] == rows.tokens[here].tolist()
        assert (rows.offsets[np.isin(rows.tokens, [PRE, MID, SUF])] == -1).all()
        text = (rows.sources == "code") & (rows.tokens >= FIRST)
        assert (rows.scored[text] == (rows.tokens[text] % 2 == 0)).all()
        assert PRE not in rows.tokens[rows.sources == "web"]
        seen.append(PRE in rows.tokens)

    code = Source(masked, packing=FillInTheMiddle(rate=1, **IDS), transforms=[check])
    mixture = Mixture({"code": code, "web": cache}, {"code": 1, "web": 1})
    options = {"seq_len": 32, "global_batch_size": 6, "steps": 10, "layout": layout}
    list(Loader(mixture, transforms=[check], **options))
    assert seen == [True] * 20


def test_views_and_stages_give_every_token_once(cache):
    view, packing = cache.where("tokens > 30"), FillInTheMiddle(**IDS)
    stages = [
        Stage(view, seq_len=20, steps=30, packing=packing),
        Stage(view, seq_len=24, steps=30),
        Stage(view, seq_len=48, epochs=1, packing=packing),
    ]
    loader = Loader(stages, global_batch_size=4, drop_last=False)
    assert sorted(text_of(loader)) == [i for ids in view for i in ids[1:-1].tolist()]
    for step, row in loader.find(document := int(view.documents[5])):
        assert document in [piece.document for piece in loader.trace(step)[row]]


def test_a_stream_looks_up_its_sentinels(tmp_path):
    texts = sentences(200)
    stream = tokenmill.Stream(
        write_jsonl(tmp_path / "a.jsonl", texts), tokenizer="bytes", window_tokens=4096
    )
    packing = FillInTheMiddle(rate=1, **NAMED)
    loader = Loader(stream, seq_len=400, global_batch_size=2, packing=packing, drop_last=False)
    pieces = [part for batch in loader for row in segments(batch) for part in row if part[0] == 257]
    assert sorted(bytes(undone(p, 257, 259, 258, 256)[:-1]).decode() for p in pieces) == sorted(
        texts
    )


def test_a_state_and_the_commands_know_the_packing(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", sentences(50))
    cache = tokenmill.build(source, tmp_path / "c", tokenizer="bytes", workers=1, progress=False)
    (recipe := tmp_path / "r.toml").write_text(
        'data = "c"\nseq_len = 64\nglobal_batch_size = 2\ntransforms = ["goldfish"]\n'
        'extras = ["token_bytes"]\npacking = {name = "fill_in_the_middle", rate = 1, '
        'prefix = "<bos>", middle = "<mask>", suffix = 258}'
    )
    loader = tokenmill.load_recipe(recipe)
    loader.seek(3)
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    for words in (["show", recipe], ["show", tmp_path / "c", "--state", tmp_path / "state.json"]):
        done = subprocess.run([sys.executable, "-m", "tokenmill", *words], capture_output=True)
        assert b"<mask>" in done.stdout, done.stderr
    other = Loader(cache, seq_len=64, global_batch_size=2, packing=FillInTheMiddle(**NAMED))
    with pytest.raises(TokenmillError, match=r"packing was .*rate=1"):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("sentinels", "options", "message"),
    [
        ({"prefix": "<fim_prefix>"}, {}, "no tokenizer"),
        ({"prefix": 2**16}, {}, "not among"),
        ({"prefix": MID}, {}, "both the id 4"),
        ({"prefix": -1}, {}, "prefix must be"),
        ({"rate": 1.5}, {}, "from 0 to 1"),
        ({}, {"seq_len": 5}, "at least 6"),
        ({}, {"objective": tokenmill.MaskedLM(mask_id=9)}, "MaskedLM does not"),
    ],
)
def test_refusals(cache, sentinels, options, message):
    options = {"seq_len": 16, "global_batch_size": 2} | options
    with pytest.raises(TokenmillError, match=message):
        Loader(cache, packing=FillInTheMiddle(**IDS | sentinels), **options)


def test_a_token_that_the_tokenizer_lacks_is_named(tmp_path):
    stream = tokenmill.Stream(write_jsonl(tmp_path / "a.jsonl", ["a"]), tokenizer="bytes")
    packing = FillInTheMiddle(**NAMED | {"middle": "<fim_middle>"})
    with pytest.raises(TokenmillError, match="'<fim_middle>', which is not among"):
        Loader(stream, seq_len=16, global_batch_size=1, packing=packing)


def stored_and_served(loader, cache):
    """Each piece's document, start and stored ids, with the ids that its row has."""
    for step, batch in enumerate(loader):
        for row, traced in zip(segments(batch), loader.trace(step), strict=True):
            for (_, document, start, length), served in zip(traced, row, strict=False):
                yield document, start, cache[document][start : start + length].tolist(), served


@given(lengths=st.lists(st.integers(0, 9), min_size=1, max_size=30), seq_len=st.integers(6, 60))
def test_with_a_separator_one_file_is_infilled(tmp_path_factory, lengths, seq_len):
    folder, separator = tmp_path_factory.mktemp("files"), 9999
    options = {"join": "document // 8", "separator": separator, "workers": 1, "progress": False}
    repos = tokenmill.reorder(numbered(folder / "files", lengths), folder / "repos", **options)
    packing = FillInTheMiddle(rate=1, separator=separator, **IDS)
    loader = Loader(repos, seq_len=seq_len, global_batch_size=1, packing=packing, epochs=2)

    def files(ids):
        edges = [-1, *(i for i, each in enumerate(ids) if each == separator), len(ids)]
        return [ids[a + 1 : b] for a, b in pairwise(edges)]

    for _, _, stored, served in stored_and_served(loader, repos):
        assert [undone(file) for file in files(served)] == files(stored)


def test_files_are_chosen_by_their_lengths(tmp_path):
    cache = cache_of(tmp_path, [[*[10] * 30, 9, *[11] * 10, 9, 9]], pad_id=PAD)
    packing = FillInTheMiddle(rate=1, separator=9, **IDS)
    rows = Loader(cache, seq_len=46, global_batch_size=2000, packing=packing, steps=1)[0]
    places = (rows["input_ids"] == PRE).argmax(axis=1)
    assert set(places) == {0, 31}
    assert (places == 0).mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("seq_len", [40, 300])
def test_infilling_stays_within_one_scored_turn(tmp_path, seq_len):
    turns = [user("one two"), assistant("three four five"), user("six"), assistant("seven eight")]
    chat = conversations.build([turns] * 20, tmp_path / "chat")
    packing = FillInTheMiddle(rate=1, prefix=200, middle=201, suffix=202)
    loader = Loader(chat, seq_len=seq_len, global_batch_size=1, packing=packing)
    moved = 0
    for document, start, stored, served in stored_and_served(loader, chat):
        plain = [i for i in served if i not in (200, 201, 202)]
        assert sorted(plain) == sorted(stored)
        if changed := np.flatnonzero(np.not_equal(plain, stored)).tolist():
            assert chat.loss_mask(document)[start + changed[0] : start + changed[-1] + 1].all()
            assert chat.eos_id not in stored[changed[0] : changed[-1] + 1]
            moved += 1
    assert moved > 10

    unmasked = conversations.build([turns], tmp_path / "all", loss_on="all")
    with pytest.raises(TokenmillError, match="turns by its loss mask"):
        Loader(unmasked, seq_len=seq_len, global_batch_size=1, packing=packing)
