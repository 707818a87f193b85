"""A view gives exactly the batches that a cache built from just its documents would."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rows import lengths_around, listed, numbered, stored

import tokenmill
from tokenmill import Loader, TokenmillError
from tokenmill.cache.views import view_index

RUNS = {
    "concat": {},
    "best_fit": {"packing": "best_fit"},
    "split": {"packing": "split"},
    "truncate": {"packing": "truncate"},
    "windows": {"packing": tokenmill.Windows(stride=5)},
    "drop_cls": {"packing": tokenmill.Concat(drop_cls=True)},
    "infilling": {"packing": tokenmill.FillInTheMiddle(prefix=4, middle=5, suffix=6)},
    "pairs": {
        "packing": tokenmill.SentencePairs(),
        "objective": "masked_lm",
        "layout": "transformers",
    },
    "goldfish": {
        "transforms": [tokenmill.Goldfish(context=2)],
        "objective": tokenmill.CausalLM(isolate_documents=False),
    },
}
CHAINS = st.lists(
    st.one_of(
        st.tuples(st.just("where"), st.integers(2, 4)),
        st.tuples(st.just("select"), st.sets(st.integers(0, 19), min_size=10)),
        st.tuples(st.just("sample"), st.floats(0.4, 1)),
        st.tuples(st.just("without"), st.integers(4, 9)),
        st.tuples(st.just("repeat"), st.sampled_from([2, 1.5, "1 + document % 3"])),
    ),
    min_size=1,
    max_size=3,
)
LENGTHS = st.tuples(lengths_around(8, 16), st.lists(st.integers(1, 24), min_size=4, max_size=4))
LOADING = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["transformers", "varlen", "shifted"]),
        "shuffle": st.sampled_from([True, False, tokenmill.BlockShuffle(block_tokens=16)]),
        "world_size": st.integers(1, 3),
        "rank": st.integers(0, 5),
    }
).map(lambda options: options | {"rank": options["rank"] % options["world_size"]})


def score(document):
    return None if document % 7 == 6 else document * 5 % 11


def follow(cache, chain):
    """The view, and how often it should hold each document: a least and a most."""
    view, held = cache, dict.fromkeys(range(len(cache)), (1, 1))
    for seed, (name, value) in enumerate(chain):
        kept = set(held)
        if name == "where":
            view = view.where(f"(score + tokens) % {value} > 0")
            kept = {d for d in held if score(d) is not None and (score(d) + len(cache[d])) % value}
        elif name == "select":
            kept = {d for d in value if d < len(cache)}
            view = view.select(kept)
        elif name == "sample":
            view = view.sample(value, seed=seed)
            kept = set(cache.sample(value, seed=seed).documents)
        elif name == "without":
            view = view.without(cache.where(f"tokens < {value}"))
            kept = {d for d in held if len(cache[d]) >= value}
        else:
            view = view.repeat(value)
            times = {d: 1 + d % 3 if isinstance(value, str) else value for d in held}
            held = {d: (a * times[d] // 1, -(-b * times[d] // 1)) for d, (a, b) in held.items()}
        held = {d: counts for d, counts in held.items() if d in kept}
    return view, held


class Corpus:
    """A cache whose every token is unique, with line ends, a score and perhaps loss masks."""

    def __init__(self, folder, lengths, block, masked=False):
        self.folder, self.block = folder, block
        self.documents = numbered([*lengths[0], *lengths[1]], encoder=True)
        self.columns = {
            "line_ends": [[*range(3, len(d) - 1, 3), len(d) - 1] for d in self.documents]
        }
        if masked:
            self.columns["masks"] = [np.array(d) % 3 > 0 for d in self.documents]
        self.cache = self.stored(range(len(self.documents)), per_shard=3)
        scores = [*map(score, range(len(self.documents)))]
        tokenmill.annotate(self.cache, {"score": scores}, progress=False)

    def stored(self, numbers, **options):
        columns = {name: [each[d] for d in numbers] for name, each in self.columns.items()}
        documents = [self.documents[d] for d in numbers]
        return stored(self.folder, documents, encoder=True, **columns, **options)

    def view_and_twin(self, chain):
        """A view, and a cache of what it should hold, or None if that is nothing."""
        view, held = follow(self.cache, chain)
        counts = Counter(view.documents.tolist())
        assert counts.keys() == held.keys()
        assert all(least <= counts[d] <= most for d, (least, most) in held.items())
        copies = sorted((d // self.block, n, d) for d in counts for n in range(counts[d]))
        assert view.documents.tolist() == [d for _, _, d in copies]
        return view, self.stored(view.documents) if held else None


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    def make(lengths, block, **options):
        monkeypatch.setattr(view_index, "BLOCK_DOCUMENTS", block)
        monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / f"home-{block}"))
        return Corpus(tmp_path, lengths, block, **options)

    return make


@pytest.mark.parametrize("run", RUNS)
@settings(max_examples=12)
@given(
    lengths=LENGTHS,
    chain=CHAINS,
    loading=LOADING,
    block=st.sampled_from([4, 2**18]),
    masked=st.booleans(),
)
def test_a_view_gives_the_batches_of_a_cache_of_its_documents(
    corpus, run, lengths, chain, loading, block, masked
):
    made = corpus(lengths, block, masked=masked and run not in ("pairs", "infilling"))
    view, twin = made.view_and_twin(chain)
    options = {"seq_len": 8, "global_batch_size": 6, "steps": 9, "packing": "concat"}
    options |= loading | RUNS[run]
    if twin is None:
        with pytest.raises(TokenmillError, match="is empty"):
            Loader(view, **options)
        return
    assert [d.tolist() for d in view] == [d.tolist() for d in twin]
    assert view.num_tokens == twin.num_tokens
    ours, theirs = Loader(view, **options), Loader(twin, **options)
    assert list(map(listed, ours)) == list(map(listed, theirs))
    assert ours.counts() == theirs.counts()
    assert ours.trace(3) == [
        [piece._replace(document=view.documents[piece.document]) for piece in row]
        for row in theirs.trace(3)
    ]
    for document in range(0, len(made.cache), 3):
        copies = np.flatnonzero(view.documents == document)
        assert ours.find(document) == sorted({use for c in copies for use in theirs.find(c)})


@pytest.mark.filterwarnings("ignore:The sources .* overlap")
@settings(max_examples=15)
@given(lengths=LENGTHS, chains=st.tuples(CHAINS, CHAINS), loading=LOADING)
def test_so_does_a_mixture_of_views(corpus, lengths, chains, loading):
    made = corpus(lengths, 2**18)
    pairs = {name: made.view_and_twin(chain) for name, chain in zip("ab", chains, strict=True)}
    pairs = {name: pair for name, pair in pairs.items() if pair[1] is not None}
    pairs["whole"] = made.cache, made.cache
    options = {"seq_len": 8, "global_batch_size": 6, "steps": 9, **loading}
    ours, theirs = (
        Loader(tokenmill.Mixture({name: pair[n] for name, pair in pairs.items()}), **options)
        for n in range(2)
    )
    assert list(map(listed, ours)) == list(map(listed, theirs))
    assert ours.usage() == theirs.usage()
