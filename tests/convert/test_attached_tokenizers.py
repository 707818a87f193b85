"""A tokenizer that is attached to a cache of ids gives it text, and changes nothing else."""

import numpy as np
import pytest
from support import commands
from support.caches import snapshot
from support.token_files import imported, save
from support.tokenizers import save as save_tokenizer
from support.tokenizers import word_spec

import tokenmill
from tokenmill import TokenmillError

TEXTS = [f"the mill turns {n} times" for n in range(40)]
END = 256  # of the `bytes` tokenizer
DOCUMENTS = [[*text.encode(), END] for text in TEXTS]


def ids_only(folder, documents=DOCUMENTS, **options):
    source = save("megatron", folder / "in", documents)
    return imported(source, folder / "out", "megatron", **options)


def loader(path, **options):
    view = tokenmill.open_cache(path, **options).where("score > 3")
    return tokenmill.Loader(view, seq_len=32, global_batch_size=2, packing="best_fit")


@pytest.mark.parametrize("in_place", [False, True])
def test_the_run_goes_on_and_the_text_can_be_read(tmp_path, in_place):
    out, more = tmp_path / "out", {"attributes_dir": tmp_path / "more"}
    cache = ids_only(tmp_path, eos_id=END, in_place=in_place)
    tokenmill.annotate(cache, {"score": np.arange(40)}, progress=False, **more)
    running = loader(out, **more)
    batches = iter(running)
    next(batches)
    state, expected = running.state_dict(), [batch["input_ids"].tolist() for batch in batches]
    with pytest.raises(TokenmillError, match="tokenmill attach-tokenizer"):
        cache.decode(cache[0])

    tokenmill.attach_tokenizer(out, "bytes")
    resumed = loader(out, **more)
    resumed.load_state_dict(state)
    assert [batch["input_ids"].tolist() for batch in resumed] == expected
    attached = tokenmill.open_cache(out)
    assert attached.fingerprint == cache.fingerprint
    assert attached.decode(attached[7][:-1]) == TEXTS[7]
    assert len(tokenmill.search(attached, "turns 17", progress=False)) == 1

    again = ids_only(tmp_path, eos_id=END, in_place=in_place)
    assert again.decode(again[7][:-1]) == TEXTS[7]


def test_a_copy_keeps_it_though_its_ids_stop_short_of_the_tokenizers(tmp_path):
    ids_only(tmp_path, [document[:-1] for document in DOCUMENTS])
    commands.run("attach-tokenizer", tmp_path / "out", "--tokenizer", "bytes")
    copy = tokenmill.copy_cache(tmp_path / "out", tmp_path / "copy", progress=False)
    assert copy.vocab_size == ord("u") + 1
    tokenmill.annotate(copy, {"size": lambda texts: [*map(len, texts)]}, progress=False)
    sizes = tokenmill.open_cache(tmp_path / "copy").attributes(["size"])["size"]
    assert sizes.to_pylist() == list(map(len, TEXTS))
    with pytest.raises(TokenmillError, match="was made with a tokenizer"):
        tokenmill.attach_tokenizer(copy, "bytes", overwrite=True)


def test_a_tokenizer_that_cannot_have_made_the_ids_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="holds the id 5,000"):
        tokenmill.attach_tokenizer(ids_only(tmp_path / "a", [[5000, END]]), "bytes")
    lines = ids_only(tmp_path / "b", [[65, 10]], eos_id=10)
    with pytest.raises(TokenmillError, match=r"end token, 10, is none of .* eos_id=10"):
        tokenmill.attach_tokenizer(lines, "bytes")
    assert not list(tmp_path.glob("*/out/tokenizer"))
    tokenmill.attach_tokenizer(lines, "bytes", eos_id=10)
    tokenmill.attach_tokenizer(ids_only(tmp_path / "padded", vocab_size=1024), "bytes")
    assert tokenmill.open_cache(tmp_path / "padded/out").decode([65]) == "A"


def test_it_is_checked_replaced_only_if_asked_and_goes_with_its_cache(tmp_path):
    out, words = tmp_path / "out", save_tokenizer(tmp_path / "words", word_spec())
    ids_only(tmp_path, [[1, 2]])
    tokenmill.attach_tokenizer(out, words)
    with pytest.raises(TokenmillError, match="Another tokenizer is attached"):
        tokenmill.attach_tokenizer(out, "bytes")
    tokenmill.attach_tokenizer(out, "bytes", overwrite=True)
    assert tokenmill.open_cache(out).decode([2]) == "\2"
    (out / "tokenizer/tokenizer.json").write_text("{}")
    with pytest.raises(TokenmillError, match=r"tokenizer\.json does not match its checksum"):
        tokenmill.open_cache(out).decode([2])

    ids_only(tmp_path, overwrite=True)
    ids_only(tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh/out")


@pytest.mark.parametrize("in_place", [False, True])
def test_it_can_be_annotated_and_reordered(tmp_path, in_place):
    ids_only(tmp_path, eos_id=END, in_place=in_place)
    tokenmill.attach_tokenizer(out := tmp_path / "out", "bytes")
    sized = tokenmill.annotate(out, {"size": lambda texts: [*map(len, texts)]}, progress=False)
    assert sized.attributes("size")["size"].to_pylist() == list(map(len, TEXTS))
    ordered = tokenmill.reorder(out, tmp_path / "ordered", by="characters", progress=False)
    assert sorted(ids.tolist() for ids in ordered) == sorted(DOCUMENTS)


def test_unions_and_mixtures_compare_attached_tokenizers(tmp_path):
    caches = {}
    for name, words in {"abc": "abc", "same": "abc", "cba": "cba", "more": "abcd"}.items():
        ids_only(
            tmp_path / name, [[3, 4, 5, 2], [3 + len(caches) % 3] * len(caches) + [2]], eos_id=2
        )
        tokenizer = save_tokenizer(tmp_path / name / "words", word_spec(words))
        tokenmill.attach_tokenizer(tmp_path / name / "out", tokenizer)
        caches[name] = tmp_path / name / "out"
    bare = ids_only(tmp_path / "bare", [[5, 5, 2]], eos_id=2)

    def mixed(members):
        mixture = tokenmill.Mixture({str(number): each for number, each in enumerate(members)})
        return tokenmill.Loader(mixture, seq_len=2, global_batch_size=1)

    for together in (tokenmill.open_cache, mixed):
        assert len(together([bare, caches["abc"], caches["same"], caches["more"]]))
        for members in ([caches["abc"], caches["cba"]], [bare, caches["cba"], caches["more"]]):
            with pytest.raises(TokenmillError, match="different vocabularies"):
                together(members)
