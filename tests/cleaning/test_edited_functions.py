"""A function that is edited under the same version, in a build or in `annotate`."""

import subprocess
import sys

import pytest
from support.attributes import build, values
from support.caches import snapshot, write_jsonl

from tokenmill import CleaningFunction, TokenmillError, annotate

SCRIPT = '''
import functools, re, types

EMAIL = re.compile("nothing")
WORDS = {"flour", "salt", "rye"}
calls, model = [], None

def mask(text, mark="X"):
    return EMAIL.sub(mark, text)

@functools.cache
def ending():
    return "."

class Cleaner:
    WIDTH = 99
    def __init__(self, start):
        self.start = start
    def __call__(self, text):
        return text[self.start : self.WIDTH]

def repeating(times):
    return lambda text: text * times

cleaner, repeat, strip = Cleaner(0), repeating(1), functools.partial(str.strip)

def clean(record):
    """Scrubs."""
    global model
    model = model or object()
    calls.append(record)
    words = [word for word in mask(record["text"]).split() if word not in WORDS]
    return strip(repeat(cleaner(" ".join(words)))) + ending()

def column(texts):
    return [clean({"text": text}) for text in texts]
'''
EDITS = [
    ('" ".join', '"-".join'),
    ('"nothing"', r'r"\S+@\S+"'),
    ("EMAIL.sub(mark, text)", "text.upper()"),
    ('"salt"', '"Write"'),
    ('return "."', 'return "!"'),
    ("WIDTH = 99", "WIDTH = 5"),
    ("Cleaner(0)", "Cleaner(2)"),
    ("self.start : self.WIDTH", "::-1"),
    ("repeating(1)", "repeating(2)"),
    ("str.strip", "str.upper"),
]
TEXT = "Write to miller@mill.example about flour"


def loaded(source):
    namespace = {"__name__": "mine"}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed(tmp_path, edit):
    source, out = write_jsonl(tmp_path / "a.jsonl", [TEXT]), tmp_path / "cache"
    old, new = loaded(SCRIPT), loaded(SCRIPT.replace(*edit))
    expected = loaded(SCRIPT.replace(*edit))["column"]([TEXT])
    assert expected != loaded(SCRIPT)["column"]([TEXT])

    def cleaned(module, **options):
        step = CleaningFunction(module["clean"], name="clean", version=1)
        return build(source, out, clean=[step], **options)

    cleaned(old)
    with pytest.raises(TokenmillError, match="function_code was"):
        cleaned(new)
    cache = cleaned(new, overwrite=True)
    assert cache.decode(cache[0][:-1]).endswith(expected[0])

    plain = build(source, tmp_path / "plain")
    annotate(plain, old["column"], version=1, workers=1)
    with pytest.raises(TokenmillError, match="other input, settings or code"):
        annotate(plain, new["column"], version=1, workers=1)
    annotate(plain, new["column"], version=1, workers=1, overwrite=True)
    assert values(plain, "column") == expected


def test_an_interrupted_run_is_not_mixed_with_the_edited_function(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.prepare.annotate.shared_pass._LEAST_UNIT", 20)
    cache = build(write_jsonl(tmp_path / "a.jsonl", [TEXT] * 5 + ["stop"]), tmp_path / "cache")
    with pytest.raises(TokenmillError, match="ZeroDivisionError"):
        annotate(cache, {"n": lambda texts: [1 // (t != "stop") for t in texts]}, version=1)
    annotate(cache, {"n": lambda texts: [2 for _ in texts]}, version=1)
    assert values(cache, "n") == [2] * 6


def test_comments_state_and_a_new_process_are_no_edit(tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", [TEXT]), tmp_path / "cache"
    path = tmp_path / "mine.py"
    path.write_text(SCRIPT)
    step = f"function:{path}:clean@1"
    build(source, out, clean=[step])
    before = snapshot(out)
    build(source, out, clean=[step])  # by now it has filled `calls` and `model`
    path.write_text("# A note.\n" + SCRIPT.replace("Scrubs.", "Cleans.") + "\ndef other(): pass\n")
    words = "build", source, "--out", out, "--tokenizer", "bytes", "--clean", step
    subprocess.run([sys.executable, "-m", "tokenmill", *words], check=True)
    assert snapshot(out) == before


def test_an_edit_to_a_module_that_the_function_uses_is_noticed(tmp_path, monkeypatch):
    source, out = write_jsonl(tmp_path / "a.jsonl", [TEXT]), tmp_path / "cache"
    monkeypatch.syspath_prepend(tmp_path)
    for number, body in enumerate(["text", "text.upper()"]):
        (tmp_path / "scrubbing.py").write_text(f"def scrub(text): return {body}")
        monkeypatch.delitem(sys.modules, "scrubbing", raising=False)
        module = loaded(
            "import scrubbing\ndef clean(record): return scrubbing.scrub(record['text'])"
        )
        step = CleaningFunction(module["clean"], name="clean", version=1)
        cache = build(source, out, clean=[step], overwrite=bool(number))
    assert TEXT.upper() in cache.decode(cache[0])
