"""Documents whose text a tokenizer would lose are bad records, and all others keep their ids."""

import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support.attributes import build
from support.caches import write_jsonl
from support.tokenizers import library, save, word_spec

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cache.cache import open_dataset

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
SOUND = [
    "The mill of Zhang Wei (张伟) has ground wheat since 1840 {or so}, for £2 a sack ~ cheap!",
    "ok 👍👍👍",
    "Heading\n~~~~~~~~~~~~~~~~~~~~",
    "~ ~ ~",
    f"The key is {'Zm9v' * 40}",
    "CAFÉ ＭＩＬＬ naïve ﬁsh",
]
LOST = [
    "磨坊",
    "磨坊的水车在河边转动，已经有一百年了。2019年，我们去了那里。",
    "The sign over the door of the old mill says: " + "ሰላም ለዓለም " * 4,
    "โรงสีตั้งอยู่ริมแม่น้ำ",
    "🎉" * 30,
]


@pytest.mark.parametrize("name", [BERT, T5])
def test_english_with_some_unknown_characters_has_the_librarys_ids(tmp_path, hub, name):
    theirs = library(hf_hub_download(hub(name), "tokenizer.json"))
    cache = build(SOUND, tmp_path / "c", tokenizer=name)
    assert [ids.tolist() for ids in cache] == [theirs.encode(text).ids for text in SOUND]
    assert sum(open_dataset(cache).vocabulary.unk_id in ids for ids in cache) >= 3


@pytest.mark.parametrize("name", [BERT, T5])
def test_lost_text_stops_a_build_or_is_counted(tmp_path, hub, name):
    file = write_jsonl(tmp_path / "a.jsonl", [SOUND[0], *LOST, SOUND[1]])
    with pytest.raises(TokenmillError, match="line 2: the tokenizer does not know 2 of its 2"):
        build(file, tmp_path / "c", tokenizer=hub(name))
    with pytest.warns(TokenmillWarning, match=f"Bad records left out: {len(LOST)}"):
        cache = build(file, tmp_path / "c", tokenizer=name, on_error="skip")
    assert [cache.origin(n).record for n in range(len(cache))] == [1, len(LOST) + 2]


def test_a_stream_and_a_completion_follow_the_same_rule(tmp_path, hub):
    file = write_jsonl(tmp_path / "a.jsonl", [SOUND[0], LOST[1]] * 4)

    def ids(**options):
        stream = tokenmill.Stream(file, tokenizer=hub(T5), **options)
        batches = tokenmill.Loader(stream, seq_len=8, global_batch_size=1)
        return np.concatenate([batch["input_ids"] for batch in batches]), stream

    with pytest.raises(TokenmillError, match="the tokenizer does not know"):
        ids()
    with pytest.warns(TokenmillWarning, match="does not know"):
        assert ids(on_error="skip")[1].dropped == {"bad record": 4}
    with pytest.raises(TokenmillError, match="the tokenizer does not know"):
        build([{"q": "Say it:", "text": LOST[1]}], tmp_path / "c", tokenizer=T5, prompt_field="q")


def test_a_sentencepiece_model_follows_it_too(tmp_path, hub):
    from huggingface_hub import hf_hub_download

    model = shutil.copy(hf_hub_download(hub(T5), "spiece.model"), tmp_path)
    with pytest.warns(TokenmillWarning, match=f"Bad records left out: {len(LOST)}"):
        cache = build(iter(SOUND + LOST), tmp_path / "c", tokenizer=model, on_error="skip")
    assert len(cache) == len(SOUND)


def test_words_that_a_small_vocabulary_lacks_are_no_loss(tmp_path):
    folder = save(tmp_path / "t", word_spec(["the", "mill"]))
    cache = build(["the Time it hit them"], tmp_path / "c", tokenizer=folder, eos="</s>")
    assert cache[0].tolist() == [3, 0, 0, 0, 0, 2]


def test_a_tokenizer_that_drops_what_it_does_not_know(tmp_path):
    spec = word_spec("mil,")
    spec["model"] = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": []}
    options = {"tokenizer": save(tmp_path / "t", spec), "eos": "</s>"}
    assert build(["mill, 磨"], tmp_path / "c", **options)[0].tolist() == [3, 4, 5, 5, 6, 2]
    with pytest.raises(TokenmillError, match="does not know 4 of its 5"):
        build(iter(["磨坊,水车"]), tmp_path / "d", **options)
