"""What is passed on, a report or a cache, holds no text that was not asked for."""

import json
import tarfile

import pytest
from support.caches import snapshot
from support.seeing import command

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

QUIET = {"progress": False, "workers": 1}
SECRET = "hunter2"
GOOD = {"text": "fine", "messages": [{"role": "assistant", "content": "fine"}]}
TEMPLATE = """{% for m in messages %}
{%- if m.content.startswith('bad') %}{{ raise_exception(m.content) }}{% endif -%}
{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"""
CHAT = {"messages_field": "messages", "chat_template": TEMPLATE, "loss_on": "all"}


def test_a_report_holds_text_only_on_request(tmp_path):
    rows = [
        {"text": f"bodyword {n}", "url": f"urlword{n % 3}", "tags": [["tagword"]], "score": n % 2}
        for n in range(40)
    ]
    source = tmp_path / "fileword.jsonl"
    source.write_text("\n".join([*map(json.dumps, rows), "{broken"]))
    with pytest.warns(TokenmillWarning, match="Bad records"):
        options = {"tokenizer": "bytes", "fields": ["url", "tags", "score"], "on_error": "skip"}
        cache = tokenmill.build(source, tmp_path / "cache", **options, **QUIET)
    marks = {"contaminated": [True, False] * 20, "contaminated_set": ["setword", None] * 20}
    tokenmill.annotate(cache, marks, progress=False)

    def page(*flags):
        run = "--seq-len", 32, "--global-batch-size", 2, "--out", tmp_path / "page.html"
        command("report", tmp_path / "cache", *run, *flags)
        return (tmp_path / "page.html").read_text()

    plain, full = page(), page("--show-text")
    for word in "bodyword", "urlword", "tagword", "setword", "fileword":
        assert word in full and word not in plain
    assert "NOT contaminated" in plain and "<h3>url</h3>" in plain and "<th>1</th>" in plain


def stored_bytes(folder):
    return b"".join(filter(None, snapshot(folder).values()))


def to_number(record):
    return record["text"] if record["text"] == "fine" else str(int(record["text"]))


@pytest.mark.parametrize(
    ("line", "options", "kept"),
    [
        (f'{{"text": {SECRET}}}', {}, "it is not valid JSON"),
        (json.dumps({SECRET: 1}), {}, "it has no field 'text'"),
        (json.dumps({"text": 1, f"it's {SECRET}": 1}), {}, "its 'text' is of type int"),
        (
            json.dumps({"text": SECRET}),
            {"clean": [tokenmill.CleaningFunction(to_number, name="number", version=1)]},
            "raised ValueError",
        ),
        (json.dumps({"messages": [{"from": SECRET, "value": "a"}]}), CHAT, "its message 1"),
        (json.dumps({"messages": [{SECRET: "a"}]}), CHAT, "its message 1"),
        (
            json.dumps({"messages": [{"role": "assistant", "content": f"bad {SECRET}"}]}),
            CHAT,
            "the chat template rejects it",
        ),
    ],
)
@pytest.mark.parametrize("archived", [False, True])
def test_no_stored_file_quotes_a_skipped_record(tmp_path, line, options, kept, archived):
    source = tmp_path / "a.jsonl"
    source.write_text(f"{json.dumps(GOOD)}\n{line}\n")
    if archived:
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(source, "a.jsonl")
        source = tmp_path / "a.tar"
    options = {"tokenizer": "bytes", **options, **QUIET}
    with pytest.raises(TokenmillError, match=SECRET):  # an error, which is not stored, does quote
        tokenmill.build(source, tmp_path / "stopped", **options)
    with pytest.warns(TokenmillWarning, match="record 2"):
        tokenmill.build(source, tmp_path / "cache", on_error="skip", **options)
    assert kept in command("info", tmp_path / "cache")
    for folder in "stopped", "cache":
        assert SECRET.encode() not in stored_bytes(tmp_path / folder)


def test_a_copy_drops_the_quotations_that_its_input_has(tmp_path, request):
    old = request.config.rootpath / "tests/fixtures/v1/cache"
    tokenmill.copy_cache(old, tmp_path, **QUIET)
    assert b"its fields are" in stored_bytes(old)
    assert b"its fields are" not in stored_bytes(tmp_path)
