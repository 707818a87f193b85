import json
import shutil
import signal
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import commands
from support.caches import sentences, snapshot
from support.token_files import (
    EOS,
    FORMATS,
    flat,
    imported,
    lists,
    put,
    save,
    save_datatrove,
    save_llmc,
    save_megatron,
    save_mistral,
    save_parquet,
    save_raw,
    some_documents,
)

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cache.cache import open_dataset
from tokenmill.convert import importing, inputs

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
DOCUMENTS = some_documents()
ids = st.lists(st.integers(8, 11), max_size=60)


def cut_after_eos(tokens):
    documents = [[]]
    for token in tokens:
        documents[-1].append(token)
        if token == EOS:
            documents.append([])
    return [document for document in documents if document]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("largest", [5000, 200_000])
def test_every_document_arrives_with_its_origin(tmp_path, format, largest):
    documents = some_documents(largest=largest)
    source = save(format, tmp_path / "in", documents, wide=largest > 2**16)
    cache = imported(
        source, tmp_path / "out", format, eos_id=EOS, vocab_size=largest, shard_tokens=100
    )
    assert lists(cache) == documents
    assert (cache.eos_id, cache.vocab_size) == (EOS, largest)
    assert [cache.origin(i).record for i in range(30)] == list(range(1, 31))
    assert (source / cache.origin(29).file).is_file()


@pytest.mark.parametrize("format", ["megatron", "mistral", "datatrove", "parquet"])
def test_an_index_needs_neither_tokenizer_nor_end_token(tmp_path, format):
    documents = [[5, 6], [], [7, EOS, 300], [], [1]]
    cache = imported(save(format, tmp_path / "in", documents), tmp_path / "out", format)
    assert lists(cache) == [[5, 6], [7, EOS, 300], [1]]
    assert (cache.vocab_size, cache.eos_id, cache.origin(2).record) == (301, None, 5)
    assert open_dataset(cache).part.manifest.dropped == {"empty": 2}
    with pytest.raises(TokenmillError, match="attach-tokenizer"):
        cache.decode(cache[0])
    ended = imported(tmp_path / "in", tmp_path / "ended", format, eos_id=1, add_eos=True)
    assert lists(ended) == [[5, 6, 1], [7, EOS, 300, 1], [1]]


@pytest.mark.parametrize("format", ["raw", "llmc"])
def test_without_an_index_the_end_token_must_be_named_and_occur(tmp_path, format):
    source, out = save(format, tmp_path / "in", DOCUMENTS), tmp_path / "out"
    with pytest.raises(TokenmillError, match="Pass eos_id="):
        imported(source, out, format)
    with pytest.raises(TokenmillError, match=r"corpus\.bin: the end token 3 never occurs"):
        imported(source, out, format, eos_id=3)
    whole = imported(source, out, format, documents="file")
    assert (len(whole), whole.num_tokens) == (1, len(flat(DOCUMENTS)))


@settings(max_examples=25)
@given(files=st.lists(ids.filter(len), min_size=1, max_size=3), shard=st.integers(20, 90))
def test_raw_files_lose_no_token(fresh, files, shard):
    folder, files = fresh(), [[EOS, 8] * 3, *files]  # so that the token does not wrap documents
    for number, tokens in enumerate(files):
        save_raw(folder / f"in/part-{5 * number}.npy", tokens)
    cache = imported(folder / "in", folder / "out", "raw", eos_id=EOS, shard_tokens=shard)
    assert lists(cache) == flat(map(cut_after_eos, files))
    assert open_dataset(cache).vocabulary.after == ()


@settings(max_examples=25)
@given(files=st.lists(ids, min_size=1, max_size=3), first=ids, shard=st.integers(20, 90))
def test_llmc_documents_run_on_into_the_next_shard(fresh, files, first, shard):
    folder, files = fresh(), [[*first, EOS], *files]
    for number, tokens in enumerate(files, 8):
        save_llmc(folder / f"in/web_train_{number}.bin", tokens)
    cache = imported(folder / "in", folder / "out", "llmc", eos_id=EOS, shard_tokens=shard)
    stream = flat(files)
    assert lists(cache) == cut_after_eos([*stream[1:], EOS] if stream[0] == EOS else stream)


def test_llmc_shards_are_not_joined_across_a_gap_or_a_split(tmp_path):
    shards = {"val_0": [EOS, 1], "train_1": [2, EOS, 3], "train_2": [4, EOS, 5], "train_7": [6]}
    for name, tokens in shards.items():
        save_llmc(tmp_path / f"in/web_{name}.bin", tokens)
    cache = imported(tmp_path / "in", tmp_path / "out", "llmc", eos_id=EOS)
    assert lists(cache) == [[2, EOS], [3, 4, EOS], [5], [6]]
    assert [cache.origin(i) for i in (1, 2)] == [("web_train_1.bin", 2), ("web_train_2.bin", 1)]
    assert lists(tokenmill.open_cache(tmp_path / "out", "validation")) == [[1, EOS]]


@settings(max_examples=25)
@given(
    documents=st.lists(st.lists(st.lists(st.integers(8, 11), max_size=9), max_size=7), max_size=14),
    dtype=st.sampled_from(["u1", "<i2", "<u2", "<i4", "<i8"]),
)
def test_megatron_sequences_join_into_documents(fresh, documents, dtype):
    folder, documents = fresh(), [*documents, [[1]]]
    save_megatron(folder / "a.b", documents, dtype)
    cache = imported(folder / "a.b", folder / "out", "megatron", shard_tokens=40, line_ends=True)
    assert lists(cache) == [flat(document) for document in documents if flat(document)]
    ends = np.cumsum([len(sequence) for sequence in flat(documents) if sequence])
    assert open_dataset(cache).store.line_ends(0, cache.num_tokens).tolist() == ends.tolist()


def test_megatron_sequences_are_documents_if_none_was_ever_ended(tmp_path):
    data = save_megatron(tmp_path / "corpus", [DOCUMENTS], firsts=[0])
    assert lists(imported(data, tmp_path / "out", "megatron")) == DOCUMENTS


def test_a_mistral_cache_with_stale_paths_imports_and_trains(tmp_path):
    import torch

    files = [[[3, 4, 5, 6] * (n % 5 + 1) for n in range(k, k + 9)] for k in range(12)]
    save_mistral(tmp_path / "old/train", files, f"{tmp_path}/old/train/")
    save_mistral(tmp_path / "old/validation", [[[7]]], "C:\\gone\\validation\\")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    save_parquet(tmp_path / "old/train/docs-0.parquet", [[1]])  # other data has taken the old path
    cache = imported(tmp_path / "new", tmp_path / "out", "mistral", tokenizer="bytes")
    assert lists(cache) == flat(files)
    assert cache.splits == ("train", "validation")
    assert cache.origin(-1) == ("train/docs-11.parquet", 9)

    logits, losses = torch.zeros(cache.vocab_size, cache.vocab_size, requires_grad=True), []
    for batch in tokenmill.Loader(cache, seq_len=16, global_batch_size=4, steps=20):
        tokens, labels = (torch.from_numpy(batch[key]) for key in ("input_ids", "labels"))
        loss = torch.nn.functional.cross_entropy(logits[tokens[:, :-1]].mT, labels[:, 1:])
        logits.data -= 20 * torch.autograd.grad(loss, logits)[0]
        losses.append(loss.item())
    assert losses[-1] < 0.1 < 5 < losses[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ledger_may_have_been_edited(tmp_path, encoding):
    ledger = save_mistral(tmp_path / "in", [DOCUMENTS])
    text = json.dumps(json.loads(ledger.read_text()) | {"note": "é"}, indent=2)
    ledger.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert lists(imported(ledger, tmp_path / "out", "mistral")) == DOCUMENTS


@pytest.mark.parametrize("dtype", ["<u2", ">u4", "<i8"])
def test_numpys_own_files_are_read_by_their_header(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.array([[1, EOS, 2], [3, 4, EOS]], dtype))
    cache = imported(tmp_path / "a.npy", tmp_path / "out", "raw", eos_id=EOS)
    assert lists(cache) == [[1, EOS], [2, 3, 4, EOS]]


def test_a_raw_files_width_is_never_misread_in_silence(tmp_path):
    source = save("raw", tmp_path / "in", DOCUMENTS, wide=True)
    with pytest.raises(TokenmillError, match=r"corpus\.bin: .*dtype='uint32'"):
        imported(source, tmp_path / "out", "raw", eos_id=EOS)
    assert lists(imported(source, tmp_path / "out", "raw", eos_id=EOS, dtype="uint32")) == DOCUMENTS
    narrow = save_raw(tmp_path / "narrow.bin", flat(DOCUMENTS) * 2)
    with pytest.raises(TokenmillError, match=r"narrow\.bin: it holds the id"):
        imported(narrow, tmp_path / "other", "raw", eos_id=EOS, dtype="uint32")


def test_a_nanogpt_folder_gives_two_splits_and_nothing_else(tmp_path):
    save_raw(tmp_path / "in [1]/TRAIN.BIN", [1, EOS])
    save_raw(tmp_path / "in [1]/val.bin", [2, EOS])
    save_raw(tmp_path / "in [1]/._val.bin", [3, EOS])
    put(tmp_path / "in [1]/prepare.py", b"import os\n")
    for number, source in enumerate([tmp_path / "in [1]", tmp_path.glob("in*/[!.]*")]):
        with pytest.warns(TokenmillWarning, match=r"\(1\): prepare\.py"):
            cache = imported(source, tmp_path / str(number), "raw", eos_id=EOS)
        assert (cache.splits, lists(cache)) == (("train", "validation"), [[1, EOS]])
    one = imported(tmp_path / "in [1]", tmp_path / "one", "raw", eos_id=EOS, split="validation")
    assert (one.split, lists(one)) == ("validation", [[2, EOS]])
    both = imported(tmp_path / "in [1]/*.[bB]*", tmp_path / "all", "raw", eos_id=EOS, split="all")
    assert lists(both) == [[1, EOS], [2, EOS]]


def test_a_loss_file_must_fit_its_tokens(tmp_path):
    save_datatrove(tmp_path / "in/a.ds", DOCUMENTS)
    save_datatrove(tmp_path / "in/idle-rank.ds", [])
    put(tmp_path / "in/a.ds.loss", bytes(len(flat(DOCUMENTS)) - 1))
    with pytest.raises(TokenmillError, match=r"a\.ds\.loss: it has \d+ bytes for"):
        imported(tmp_path / "in", tmp_path / "out", "datatrove")
    put(tmp_path / "in/a.ds.loss", bytes(len(flat(DOCUMENTS))))
    cache = imported(tmp_path / "in", tmp_path / "out", "datatrove")
    assert lists(cache) == DOCUMENTS and not cache.loss_mask(0).any()


def test_the_template_is_recorded_only_if_every_document_has_it(tmp_path):
    built = tokenmill.build(
        sentences(9), tmp_path / "b", tokenizer="bytes", add_bos=True, workers=1
    )
    cases = {(): ((257,), (256,)), (65, 256): ((), (256,)), (257, 65): ((257,), ())}
    for number, (extra, template) in enumerate(cases.items()):
        source = save("datatrove", tmp_path / f"in{number}", [*lists(built), extra])
        cache = imported(source, tmp_path / f"out{number}", "datatrove", tokenizer="bytes")
        assert (
            open_dataset(cache).vocabulary.before,
            open_dataset(cache).vocabulary.after,
        ) == template
        assert (cache.fingerprint == built.fingerprint) == (not extra)
        assert cache.decode(cache[0]) == built.decode(built[0])


def test_an_end_id_overrules_the_tokenizers(tmp_path):
    source = save_raw(tmp_path / "a.bin", [65, 257, 66, 257])
    cache = imported(source, tmp_path / "out", "raw", tokenizer="bytes", eos_id=257)
    assert (cache.eos_id, lists(cache)) == (257, [[65, 257], [66, 257]])


@pytest.mark.parametrize("format", FORMATS)
def test_urls_are_read(tmp_path, format):
    url = f"local://{save(format, tmp_path / 'in', DOCUMENTS)}"
    assert lists(imported(url, tmp_path / "out", format, eos_id=EOS)) == DOCUMENTS


def test_reuse_follows_the_content(tmp_path, monkeypatch):
    out, options = tmp_path / "out", {"eos_id": EOS, "shard_tokens": 100, "vocab_size": 5000}
    imported(save("megatron", tmp_path / "a", DOCUMENTS), out, "megatron", **options)
    first = commands.written(out)
    with monkeypatch.context() as patch:
        patch.delattr(inputs.FileArray, "runs")  # untouched tokens are not even read
        imported(tmp_path / "a", out, "megatron", **options)
    source = save("megatron", tmp_path / "b", DOCUMENTS)
    imported(source, out, "megatron", **options)
    assert commands.written(out) == first

    with pytest.raises(TokenmillError, match="add_eos was not set"):
        imported(source, out, "megatron", add_eos=True, **options)
    edited = [*DOCUMENTS[:-1], [*DOCUMENTS[-1][:-2], 1, EOS]]
    with pytest.raises(TokenmillError, match=r"corpus\.bin has changed.*overwrite=True"):
        imported(save("megatron", source, edited), out, "megatron", **options)
    assert lists(imported(source, out, "megatron", overwrite=True, **options)) == edited
    assert len(commands.written(out) - first) == 1
    save_megatron(source / "more", [[[1, EOS]]])
    with pytest.raises(TokenmillError, match=r"more\.bin is new"):
        imported(source, out, "megatron", **options)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("calls", [2, 7])
def test_an_interruption_in_either_pass_changes_no_byte(tmp_path, monkeypatch, format, calls):
    options = {"eos_id": EOS, "shard_tokens": 100}
    imported(save(format, tmp_path / "a", DOCUMENTS), tmp_path / "straight", format, **options)
    describe, left = importing.InputScanner.check, iter(range(calls))

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return describe(*arguments)

    source, out = save(format, tmp_path / "b", DOCUMENTS), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(importing.InputScanner, "check", interrupted)
        imported(source, out, format, **options)
    kept = commands.written(out)
    assert bool(kept) == (calls == 7)
    imported(source, out, format, **options)
    assert kept <= commands.written(out)
    assert snapshot(out) == snapshot(tmp_path / "straight")


def test_a_killed_command_goes_on(tmp_path, real_blocks):
    documents, out = some_documents(300), tmp_path / "out"
    words = "import", save("raw", tmp_path / "in", documents), "--format=raw", "--out", out
    words += "--eos-id=9", "--shard-tokens=100"
    process = commands.start(*words)
    commands.wait_until(lambda: len(list(out.glob("train/*.ds"))) > 3, process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    with pytest.raises(TokenmillError, match="not finished"):
        tokenmill.open_cache(out)
    done = commands.run(*words)
    assert "300 documents" in done.stdout and "reused" in done.stderr
    assert lists(tokenmill.open_cache(out)) == documents


def test_a_file_that_changes_between_the_passes_is_caught(tmp_path, monkeypatch):
    source, claim = save_raw(tmp_path / "a.bin", [1, 2, EOS]), importing.CacheWriter.claim
    with monkeypatch.context() as patch, pytest.raises(TokenmillError, match=r"a\.bin changed"):
        patch.setattr(
            importing.CacheWriter,
            "claim",
            lambda *a, **k: save_raw(source, [2, 1, EOS]) and claim(*a, **k),
        )
        imported(source, tmp_path / "out", "raw", eos_id=EOS)
    assert lists(imported(source, tmp_path / "out", "raw", eos_id=EOS)) == [[2, 1, EOS]]


def test_memory_does_not_grow_with_the_file(tmp_path, real_blocks):
    source = put(tmp_path / "a.bin", np.arange(1000, dtype="<u2").tobytes() * 40_000)
    tracemalloc.start()
    cache = imported(source, tmp_path / "out", "raw", eos_id=999)
    tokenmill.export_tokens(cache, tmp_path / "b.bin", format="raw", progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tmp_path / "b.bin").read_bytes() == source.read_bytes()
    assert peak < source.stat().st_size / 3


def test_a_task_that_starts_within_a_file_cuts_other_blocks_and_finds_the_same(tmp_path):
    ends = np.random.RandomState(0).randint(2, 10, 400).cumsum()
    ids = np.ones(ends[-1], np.uint16)
    ids[ends - 1] = 0
    ids.tofile(file := tmp_path / "ids.bin")
    options = {"format": "raw", "dtype": "uint16", "eos_id": 0, "vocab_size": 2, "workers": 1}
    for share in range(2):
        cache = tokenmill.import_tokens(
            file, tmp_path / "out", **options, shard_tokens=503, share=share, shares=2
        )
    assert cache.num_tokens == len(ids)
