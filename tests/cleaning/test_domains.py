import gzip
import json

import pytest
from support.attributes import values
from support.caches import texts_of, write_jsonl
from support.commands import run

import tokenmill
from tokenmill import TokenmillError

BLOCKED = [
    "https://bad.example/page",
    "http://www.a.BAD.example.:8080?x=1",
    "bad.example/no-scheme",
    "bad.example:80/x",
    "//user:good.example@bad.example#top",
    " <https://bad.example>",
    "https://bad.example\\@good.example/",
    "https://bücher.example/",
    "https://xn--bcher-kva.example/",
]
ALLOWED = [
    "https://notbad.example/",
    "https://bad.example.org/",
    "https://example/",
    "https://good.example/bad.example?u=http://bad.example/a@bad.example",
    "https://bad.example@good.example/",
    "http://[::1]/",
    "not a url",
    "",
    None,
]
RECORDS = [{"text": f"text {n}", "url": url} for n, url in enumerate(BLOCKED + ALLOWED)]
KEPT = [record["text"] for record in RECORDS[len(BLOCKED) :]]
LISTS = {
    "domains": "bad.example\nxn--bcher-kva.example",
    "windows.txt": "\ufeff# ours\r\n\r\n Bad.Example. # why\r\nBÜCHER.example\r\n",
    "mac.txt": "# ours\rbad.example\rbücher.example\r",
    "hosts": "127.0.0.1 localhost\n::1 ip6-localhost\n0.0.0.0\tbad.example bücher.example\n",
    "adblock.txt": "[Adblock Plus 2.0]\n! Title: ours\n||bad.example^\n||bücher.example^\n",
    "wildcards.conf": "*.bad.example\n.bücher.example\n",
    "urls.txt": "https://bad.example/\nhttp://bücher.example:8080\n",
    "column.csv": '"bad.example",\n"bücher.example",\n',
    "table.csv": "Rank;Domain;Kind\n1;bad.example;site\n2;bücher.example;good.example\n",
    "list.json": json.dumps(["bad.example", "bücher.example"]),
    "records.jsonl": '{"domain": "bad.example"}\n{"domain": "bücher.example"}\n',
    "list.txt.gz": "bücher.example\nbad.example\nbad.example\n",
}


def save_list(folder, name, text):
    data = text.encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder / name


def test_every_way_to_save_a_list_blocks_the_same_hosts(build, tmp_path):
    for number, (name, text) in enumerate(LISTS.items()):
        step = f"block-domains:{save_list(tmp_path, name, text)}"
        # The steps are equal, or the finished cache would be refused.
        assert texts_of(build(RECORDS, step, overwrite=not number)) == KEPT, name
    with pytest.raises(TokenmillError, match="block-domains"):
        build(RECORDS, f"block-domains:{save_list(tmp_path, name, 'a.example')}", overwrite=False)


@pytest.mark.parametrize(
    "entry", ["bad.example/page", "com", "@@||good.example^", "bad..example", "a*.example", "1,a.b"]
)
def test_an_entry_that_is_no_domain_is_refused(build, tmp_path, entry):
    path = save_list(tmp_path, "list.txt", f"bad.example\n\n{entry}\n")
    with pytest.raises(TokenmillError, match=r"list.txt, line 3: .* is not a domain"):
        build(RECORDS, f"block-domains:{path}")


def test_a_list_or_a_field_that_blocks_nothing_is_refused(build, tmp_path):
    with pytest.raises(TokenmillError, match="lists no domain"):
        build(RECORDS, f"block-domains:{save_list(tmp_path, 'list.txt', '# nothing')}")
    path = save_list(tmp_path, "list.txt", ".example")
    records = [{"text": "a", "meta": {"link": "a.example"}}, "b"]
    assert texts_of(build(records, f"block-domains:meta.link={path}")) == ["b"]
    with pytest.raises(TokenmillError, match="no record has a value for 'url'"):
        build(records, f"block-domains:{path}")


def test_the_annotator_marks_what_the_step_drops(tmp_path):
    source, out = write_jsonl(tmp_path / "data.jsonl", RECORDS), tmp_path / "cache"
    cache = tokenmill.build(source, out, tokenizer="bytes", fields="link=url")
    path = save_list(tmp_path, "domains", LISTS["domains"])
    with pytest.raises(TokenmillError, match="no attribute 'url'"):
        tokenmill.annotate(cache, tokenmill.BlockedDomains(path))
    with pytest.raises(TokenmillError, match="holds no URLs"):
        tokenmill.annotate(cache, tokenmill.BlockedDomains(path, url_field="tokens"))
    done = run("annotate", out, "blocked-domains", path, "--url-field", "link")
    assert "blocked: 9 of 18 documents" in done.stdout
    assert texts_of(tokenmill.open_cache(out).where("NOT blocked")) == KEPT
    view = cache.where("document > 7")
    tokenmill.annotate(view, {"v2": tokenmill.BlockedDomains([path], url_field="link")})
    assert values(tokenmill.open_cache(out), "v2") == [None] * 8 + [True] + [False] * 9
