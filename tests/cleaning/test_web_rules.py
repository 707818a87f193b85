import random

import pytest
from support.caches import texts_of

from tokenmill import TokenmillError

SENTENCE = "The mill stands by the river."


def test_pii_replaces_what_datatrove_does(build):
    formatters = pytest.importorskip("datatrove.pipeline.formatters")
    rng = random.Random(0)
    parts = [*"@@@....-+_ é\n[]a", "ab", "x.org", "1", "8.", "25", "256", "10.", "0", "8.8.4.4"]
    texts = ["".join(rng.choices(parts, k=30)) + "!" for _ in range(3000)]
    expected = [formatters.PIIFormatter().format(text) for text in texts]
    assert sum(map(str.__ne__, texts, expected)) > 1000
    assert texts_of(build(texts, "pii")) == expected


def test_pii_takes_other_stand_ins_and_keeps_private_addresses(build):
    text = "Ask ann@mill.example (or 8.8.8.8), not 192.168.0.1."
    assert texts_of(build([text], "pii:<EMAIL>,<IP>")) == [
        "Ask <EMAIL> (or <IP>), not 192.168.0.1."
    ]
    with pytest.raises(TokenmillError, match="both stand-ins"):
        build([text], "pii:<EMAIL>")


@pytest.mark.parametrize("step", ["pii", "c4-lines", "refinedweb-lines"])
def test_long_runs_do_not_hang(build, step):
    runs = ["a.", "a@", "@a-", "1.", "1", "[1", "- ", " ", "a-"]
    texts = [f"{SENTENCE}\n@{each * 100_000}@" for each in runs]
    assert len(build(texts, step)) == len(runs)


@pytest.mark.parametrize(
    ("step", "line", "left"),
    [
        ("c4-lines", "A line that has no final stop", None),
        ("c4-lines", "A line that only trails off...", None),
        ("c4-lines", "Only four words here.", None),
        ("c4-lines:3", "Only four words here.", "Only four words here."),
        ("c4-lines", "You have to turn JavaScript on.", None),
        ("c4-lines", "Please read our Privacy Policy first.", None),
        ("c4-lines", f"This word {'x' * 1001} is too long.", None),
        ("c4-lines", 'He said[edit] "it is very old."[12]', 'He said "it is very old."'),
        ("c4-lines", "", ""),
        ("refinedweb-lines", "BUY NOW and SAVE", None),
        ("refinedweb-lines", "ÉTÉ À LYON", None),
        ("refinedweb-lines", "NASA and ESA agree", "NASA and ESA agree"),
        ("refinedweb-lines", "2026", None),
        ("refinedweb-lines", " 1,204.5K Views!", None),
        ("refinedweb-lines", "It had 3 views", "It had 3 views"),
        ("refinedweb-lines", "Home", None),
        ("refinedweb-lines", "Sign-in to vote", "to vote"),
        ("refinedweb-lines", "A story. Read more...", "A story."),
        ("refinedweb-lines", "Items in cart", None),
        ("refinedweb-lines", "a b c d e f g h items in cart", "a b c d e f g h items in cart"),
        ("refinedweb-lines", "", ""),
    ],
)
def test_line_rules(build, step, line, left):
    lines = [SENTENCE, SENTENCE] if left is None else [SENTENCE, left, SENTENCE]
    assert texts_of(build([f"{SENTENCE}\n{line}\n{SENTENCE}\n"], step)) == ["\n".join(lines)]


def test_refinedweb_can_drop_a_page_that_loses_too_many_words(build):
    texts = ["Home\n" + "word " * words for words in (18, 19)]
    assert texts_of(build(texts, "refinedweb-lines:0.05")) == [" ".join(["word"] * 19)]
