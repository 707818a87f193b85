import json
import os
import pickle
import pty
import re
import subprocess
from contextlib import suppress

import numpy as np
import pyte
import pytest
from support import commands
from support.caches import cache_of, sentences
from support.seeing import HOSTILE_TEXTS, command, hostile_recipe, recipe, text_cache

import tokenmill
from tokenmill import Loader, Mixture, TokenmillError

SMALL = "--seq-len", 16, "--global-batch-size", 2, "--no-shuffle"
HEADING = re.compile(r"┌ (?:(\w+) )?document (\d+) .*  (?:whole, (\d+) tok|tokens (\d+):(\d+))")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown")
    text_cache(
        folder / "tiny", {"a.jsonl": ["mill", "", "水车 turns\nslowly"], "b/c.jsonl": ["end"]}
    )
    for seed, name in enumerate(["web", "code", "math"]):
        texts = {f"{name}.jsonl": sentences(60, seed)}
        text_cache(folder / name, texts, add_bos=True, line_ends=True)
    return folder


def shown_pieces(text):
    rows = []
    for row in text.split("\nRow ")[1:]:
        rows.append(
            [
                (
                    source or None,
                    int(document),
                    int(start or 0),
                    int(whole or int(stop) - int(start)),
                )
                for source, document, whole, start, stop in HEADING.findall(row)
            ]
        )
    return rows


def shown_texts(text):
    return [line[2:] for line in text.splitlines() if line.startswith("│ ")]


def test_a_batch_without_colour(folder):
    text = command("show", folder / "tiny", *SMALL, "--packing", "best_fit", "--rows", "0-1")
    assert text == (
        "Step 0   2 rows of 16 tokens   ⟨not a target⟩\n"
        "\n"
        "Row 0  10 targets, 3 padding\n"
        "┌ document 0  a.jsonl, record 1  whole, 5 tokens\n"
        "│ ⟨m⟩ill<eos>\n"
        "┌ document 1  a.jsonl, record 3  tokens 16:20 of 20\n"
        "│ ⟨w⟩ly<eos>\n"
        "┌ document 2  b/c.jsonl, record 1  whole, 4 tokens\n"
        "│ ⟨e⟩nd<eos>\n"
        "░ 3 tokens of padding\n"
        "\n"
        "Row 1  15 targets, 0 padding\n"
        "┌ document 1  a.jsonl, record 3  tokens 0:16 of 20\n"
        "│ ⟨水⟩车 turns↵slo\n"
    )


def test_a_document_and_its_record(folder):
    text = "┌ document 1  a.jsonl, record 3  whole, 20 tokens\n│ 水车 turns↵\n│ slowly<eos>\n"
    assert command("show", folder / "tiny", "--document", 1) == text
    assert command("show", folder / "tiny", "--file", "/data/a.jsonl", "--record", 3) == text
    assert "│ end<eos>" in command("show", folder / "tiny", "--file", "c.jsonl")
    assert "│ mill<eos>" in command("show", folder / "tiny")


def test_a_record_is_found_in_a_reordered_cache(folder, tmp_path):
    cache = tokenmill.reorder(
        folder / "web", tmp_path / "out", by="length", workers=1, progress=False
    )
    for record in (1, 17, 60):
        text = command("show", tmp_path / "out", "--file", "web.jsonl", "--record", record)
        assert cache.decode(cache[int(HEADING.match(text)[2])]).startswith(f"<bos>{record - 1} ")


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
@pytest.mark.parametrize(
    "keys",
    [
        {"packing": "split"},
        {"packing": "best_fit"},
        {"packing": {"name": "windows", "stride": 30}},
        {"objective": {"name": "causal_lm", "isolate_documents": False}},
    ],
)
def test_ids_and_ignored_places_are_those_of_the_batch(folder, layout, keys):
    keys = {"data": "web", "seq_len": 80, "global_batch_size": 6, **keys}
    path = recipe(folder / "run.toml", **keys)
    text = command("show", path, "--step", 3, "--ids", "--layout", layout)
    loader = tokenmill.load_recipe(path)
    assert shown_pieces(text) == loader.trace(3)
    batch = loader[3]
    for row, ids, labels in zip(
        text.split("\nRow ")[1:], batch["input_ids"], batch["labels"], strict=True
    ):
        shown = " ".join(shown_texts(row))
        assert list(map(int, re.findall(r"\d+", shown))) == ids[ids != 258].tolist()
        targets = re.sub("⟨.*?⟩", "", shown).split()
        assert list(map(int, targets)) == labels[labels >= 0].tolist()
    real = tokenmill.load_recipe(recipe(path, **keys, layout=layout))[3]
    scored = real["targets_segmentation"] > 0 if layout == "shifted" else real["labels"] >= 0
    assert sum(map(int, re.findall(r"(\d+) targets", text))) == scored.sum()


@pytest.mark.parametrize("packing", ["concat", "sentence_pairs"])
def test_masks_are_those_of_the_batch(folder, packing):
    objective = {"name": "masked_lm", "probability": 0.5, "mask_share": 0.4, "random_share": 0.3}
    keys = {"seq_len": 64, "global_batch_size": 4, "objective": objective, "packing": packing}
    path = recipe(folder / "run.toml", data="web", **keys)
    text = command("show", path, "--step", 2, "--rows", "1,3", "--ids")
    fed, labels = [], []
    for kept, chosen, plain in re.findall(r"⟦(=?)(.*?)⟧|(\d+)", " ".join(shown_texts(text))):
        originals, _, replacement = chosen.partition("→")
        for id_ in map(int, (plain or originals).split()):
            fed.append(id_ if plain or kept else int(replacement or 259))
            labels.append(-100 if plain else id_)
    batch = {key: array[[1, 3]] for key, array in tokenmill.load_recipe(path)[2].items()}
    real = batch["attention_mask"] > 0
    assert (fed, labels) == (batch["input_ids"][real].tolist(), batch["labels"][real].tolist())


@pytest.mark.parametrize("model", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_text_reads_as_the_tokenizer_decodes_it(tmp_path, hub, model):
    texts = {"a.jsonl": ["The millstones grind unhurriedly by the 水 in río"]}
    cache = text_cache(tmp_path / "c", texts, tokenizer=hub(model), reference_engine=True)
    assert shown_texts(command("show", tmp_path / "c"))[0].strip() == cache.decode(cache[0])


def test_a_cache_without_a_tokenizer_shows_ids(tmp_path):
    cache_of(tmp_path, [[5, 6, 7], [60000, 9]])
    text = command("show", tmp_path, "--seq-len", 8, "--global-batch-size", 2, "--no-drop-last")
    assert shown_texts(text) == ["⟨ 5⟩ 6 7", "⟨ 60000⟩ 9"]
    assert text.endswith("Row 1  0 targets, 8 padding\n░ 8 tokens of padding\n")


def test_a_large_batch_is_shortened_and_says_so(tmp_path):
    documents = np.arange(40000).reshape(4, -1).tolist()
    cache_of(tmp_path, documents)
    words = "show", tmp_path, "--seq-len", 10000, "--global-batch-size", 4, "--no-shuffle"
    text = command(*words)
    assert " 47 … 9,936 tokens …  9984 " in text
    assert "--full" in text
    assert len(" ".join(shown_texts(command(*words, "--full"))).replace("⟨", "").split()) == 40000
    assert " 25000 " in command(*words, "--rows", 2)


def go_on(loader, state, steps, seen):
    """Train for some steps, noting what they held. Returns the state at the end."""
    if state:
        loader.load_state_dict(state)
    for step in range(loader.step, loader.step + steps):
        seen[step] = loader.trace(step)
    loader.seek(loader.step + steps)
    return loader.state_dict()


def test_a_state_explains_a_run_that_changed_its_batch_size_and_weights(folder):
    caches = {name: folder / name for name in ("web", "code", "math")}
    fixed = {"seq_len": 40, "steps": 50, "seed": 5, "packing": tokenmill.BestFit(max_pieces=2)}
    seen, state = {}, None
    for size, weights, schedule in [
        (4, {"web": 1, "code": 1}, {}),
        (7, {"web": 1, "code": 9}, {}),
        ({0: 3, 14: 5}, {"code": 1, "math": 2}, {15: {"math": 1}}),
    ]:
        sources = {name: caches[name] for name in weights}
        mixture = Mixture(sources, weights, schedule=schedule, allow_changes=True)
        loader = Loader(mixture, global_batch_size=size, **fixed)
        state = go_on(loader, state, 4, seen)
    go_on(loader, None, 6, seen)
    (folder / "state.json").write_text(json.dumps(state))

    # The recipe has other weights, another batch size and too few steps, and omits the seed.
    path = recipe(folder / "run.toml", sources=caches, seq_len=40, global_batch_size=2, steps=3)
    words = "show", path, "--state", folder / "state.json"
    for step, rows in seen.items():
        text = command(*words, "--step", step)
        assert shown_pieces(text) == rows
        assert ("went on unchanged" in text) == (step >= 12)
    assert command(*words) == command(*words, "--step", 11)

    source, document, *_ = seen[5][6][0]
    uses = command(*words, "--source", source, "--document", document).split("tokens\n")[-1]
    assert [tuple(map(int, line.split()[:2])) for line in uses.splitlines()] == [
        (step, number)
        for step in range(12)
        for number, row in enumerate(seen[step])
        if (source, document) in [piece[:2] for piece in row]
    ]
    with pytest.raises(TokenmillError, match="seed was 5 and is now 6"):
        command(*words, "--seed", 6)


@pytest.mark.parametrize("shuffle", [True, tokenmill.BlockShuffle(block_tokens=512)])
def test_a_state_and_a_cache_are_enough_even_past_a_padded_batch(folder, shuffle):
    options = {"seq_len": 256, "shuffle": shuffle, "packing": "split", "drop_last": False}
    first, seen = Loader(folder / "web", global_batch_size=25, **options), {}
    state = go_on(first, None, len(first), seen)
    assert not seen[len(first) - 1][-1]
    later = go_on(Loader(folder / "web", global_batch_size=9, epochs=3, **options), state, 9, seen)
    for saved in (state, later):
        (folder / "state.json").write_text(json.dumps(saved))
        for step in range(saved["step"]):
            text = command("show", folder / "web", "--state", folder / "state.json", "--step", step)
            assert shown_pieces(text) == seen[step]


def test_the_padded_end_of_a_run_is_shown_from_an_earlier_state(folder):
    keys = {"seq_len": 256, "global_batch_size": 25, "drop_last": False}
    path = recipe(folder / "run.toml", data="web", **keys)
    loader = tokenmill.load_recipe(path)
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    text = command("show", path, "--state", folder / "state.json", "--step", len(loader) - 1)
    assert shown_pieces(text) == loader.trace(-1)


def test_the_launcher_is_ignored(folder):
    ranks = {"RANK": "2", "WORLD_SIZE": "3", "SLURM_NTASKS": "8"}
    assert command("show", folder / "web", *SMALL, env=ranks) == command(
        "show", folder / "web", *SMALL
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--step", 1], "needs --seq-len N and --global-batch-size N"),
        ([*SMALL, "--step", 99], "There is no step 99"),
        ([*SMALL, "--rows", 2], "has the rows 0 to 1"),
        (["--document", 3], "There is no document 3"),
        (["--document", 0, "--step", 0], "Ask for one thing"),
        (["--document", 0, "--source", "web"], "this is one cache"),
        (["--record", 1], "Name it with --file"),
        (["--file", "a.json"], "Did you mean 'a.jsonl'"),
        (["--file", "a.jsonl", "--record", 4], "has no record 4"),
        (["--file", "a.jsonl", "--record", 2], "or was dropped"),
        ([*SMALL, "--packing", "bestfit"], "Did you mean 'best_fit'"),
        (["--state", "state.pt"], "never unpickled"),
        (["--state", "other.json"], "other.json: This is not a loader's state"),
        (["--state", "web.json"], "saved with other data"),
    ],
)
def test_a_mistake_is_named(folder, monkeypatch, words, message):
    monkeypatch.chdir(folder)
    state = Loader("web", seq_len=4, global_batch_size=1).state_dict()
    (folder / "state.pt").write_bytes(pickle.dumps(state))
    (folder / "web.json").write_text(json.dumps(state))
    (folder / "other.json").write_text("[1]")
    with pytest.raises(TokenmillError, match=message):
        command("show", "tiny", *words)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return hostile_recipe(tmp_path_factory.mktemp("hostile"))


def on_a_terminal(*words, **variables):
    """What the real command writes to a terminal of 60 columns."""
    ours, theirs = pty.openpty()
    env = {k: v for k, v in os.environ.items() if "COLOR" not in k}
    env |= {"TERM": "xterm-256color", "COLUMNS": "60", **variables}
    output = b""
    with subprocess.Popen(commands.words(*words), stdout=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError):  # how Linux ends a terminal's output
            while data := os.read(ours, 2**16):
                output += data
    os.close(ours)
    assert process.returncode == 0
    return output.decode()


def test_a_terminal_gets_colour_and_obeys_nothing_in_the_corpus(hostile):
    screen = pyte.Screen(60, 400)
    pyte.Stream(screen).feed(on_a_terminal("show", hostile))
    assert screen.display[0].startswith("Step 0")
    assert not screen.title
    text = "".join(line[2:].replace(" ", "") for line in screen.display if line.startswith("│"))
    for piece in [r"\x1b[31mred\x1b[2J\x1b]0;title\x07\x9b1m\rover\x08strike", *HOSTILE_TEXTS[:5]]:
        assert piece.replace(" ", "") in text
    cells = [cell for line in screen.buffer.values() for cell in line.values()]
    assert {"cyan", "magenta"} <= {cell.fg for cell in cells}
    assert not any(cell.fg == "red" or cell.blink for cell in cells)


def test_no_color_on_a_terminal(hostile):
    text = on_a_terminal("show", hostile, NO_COLOR="1")
    assert "\x1b" not in text
    assert "⟨" in text


@pytest.mark.parametrize(
    "words", [["show"], ["show", "--full"], ["show", "--file", "good.jsonl"], ["plan"]]
)
def test_a_pipe_gets_no_control_character_and_no_forged_heading(hostile, words):
    text = command(words[0], hostile, *words[1:])
    assert text.replace("\n", "").isprintable()
    assert not re.search("^(┌ document 999|Row 77)", text, re.MULTILINE)


def test_show_imports_little_and_suits_any_encoding(folder):
    env = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPROFILEIMPORTTIME": "1"}
    done = commands.run("show", folder / "tiny", *SMALL, "--no-drop-last", env=env)
    assert r"\u2502 \u27e8\u6c34\u27e9\u8f66 turn" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"matplotlib", "jinja2", "pyarrow", "tokenizers", "gigatoken", "fsspec"}


def test_a_document_is_found_in_each_cache_that_the_stages_read(folder):
    (path := folder / "lone.toml").write_text(
        "seq_len = 64\nglobal_batch_size = 2\nshuffle = false\n"
        'stages = [{data = "web", steps = 7}, {data = "code", steps = 7}]\n'
    )
    loader = tokenmill.load_recipe(path)
    shown = commands.run("show", path, "--document", 1).stdout.split("┌ ")[1:]
    for name, text in zip(["web", "code"], shown, strict=True):
        assert text.startswith(f"{name} document 1  {name}.jsonl")
        uses = loader.find(1, source=tokenmill.open_cache(folder / name))
        listed = re.findall(r"^(\d+) +(\d+) +\d+:\d+", text, re.MULTILINE)
        assert uses and [(int(step), int(row)) for step, row in listed] == uses
    by_record = commands.run("show", path, "--file", "code.jsonl", "--record", 2).stdout
    assert by_record == f"┌ {shown[1]}"
