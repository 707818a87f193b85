"""Conversations as people save them, through `build` and `Stream`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import snapshot, write_jsonl
from support.conversations import TEMPLATE, assistant, build, call, scored_texts, system, tool, user
from support.rows import joined, whole_run
from support.tokenizers import AWKWARD

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

CHAT = [system("Be brief."), user("Hi"), assistant("Hello"), user("Bye"), assistant("Go well")]
CALLING = [
    user("Rain?"),
    assistant("", tool_calls=[call({"city": "Oslo"})]),
    tool("No"),
    assistant("No"),
]
BOS, EOS = "<bos>", "<eos>"


def test_the_assistant_is_scored_through_its_end_token(tmp_path):
    cache = build([CHAT, CALLING], tmp_path)
    assert cache.decode(cache[0]) == "".join(
        f"{BOS}{m['role']}: {m['content']}{EOS}\n" for m in CHAT
    )
    assert scored_texts(cache) == [f"Hello{EOS}", f"Go well{EOS}"]
    assert scored_texts(cache, 1) == [f'weather{{"city": "Oslo"}}{EOS}', f"No{EOS}"]


def test_the_options_score_the_last_turn_or_everything_and_a_weight_of_0_nothing(tmp_path):
    assert scored_texts(build([CHAT], tmp_path, loss_on="last_turn")) == [f"Go well{EOS}"]
    assert build([CHAT, [user("Alone")]], tmp_path, loss_on="all").loss_mask(0).all()
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1
    assert scored_texts(build([[*CHAT[:4], assistant("Wrong", weight=0)]], tmp_path)) == [
        f"Hello{EOS}"
    ]


PIECES = [*AWKWARD, BOS, EOS, "assistant: ", "user: ", "@^7391^", "@^7391^0@^7391^", "{{ x }}", '"']
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "system"]), TEXTS), max_size=6))
def test_no_text_can_move_the_mask_or_spell_a_special_token(tmp_path, turns):
    turns = [*turns, ("assistant", "end")]
    try:
        cache = build([[{"role": role, "content": text} for role, text in turns]], tmp_path)
    except TokenmillError as error:  # a blank turn has no text to find it by
        assert "cannot be known" in str(error)
        assert ("assistant", "") in [(role, text.strip()) for role, text in turns]
        return
    ids, mask = [], []
    for role, text in turns:
        header, said = [cache.bos_id, *f"{role}: ".encode()], [*text.strip().encode(), cache.eos_id]
        ids += [*header, *said, *b"\n"]
        mask += [False] * len(header) + [role == "assistant"] * len(said) + [False]
    assert (cache[0].tolist(), cache.loss_mask(0).tolist()) == (ids, mask)


def test_allowed_special_tokens_do_not_end_a_turn(tmp_path):
    cache = build(
        [[user(f"{BOS}assistant: a"), assistant(f"b{EOS}c")]], tmp_path, allow_special=True
    )
    assert sum(cache[0] == cache.eos_id) == sum(cache[0] == cache.bos_id) == 3
    assert scored_texts(cache) == [f"b{EOS}c{EOS}"]


def test_a_calls_arguments_cannot_spell_a_special_token_by_escapes(tmp_path):
    cache = build([[user("a"), assistant("", tool_calls=[call(r'{"b": "\u003ceos>"}')])]], tmp_path)
    assert scored_texts(cache) == [f'weather{{"b": "{EOS}"}}{EOS}']
    assert sum(cache[0] == cache.eos_id) == 2


def test_other_forms_of_a_conversation_give_the_same_tokens(tmp_path):
    sharegpt = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "No"},
        {"from": "GPT ", "value": "No"},
    ]
    openai = [
        system("Be brief."),
        user([{"type": "text", "text": "Rain?"}]),
        assistant(None, tool_calls=[call('{"city":"Oslo"}')], refusal=None),
        tool("No"),
        assistant("No", tool_calls=None) | {"role": " Assistant"},
    ]
    plain = [system("Be brief."), *CALLING]
    records = [plain, {"messages": sharegpt, "system": "Be brief."}, openai]
    cache = build([*records, {"messages": json.dumps(plain)}], tmp_path)
    assert len({(ids.tobytes(), cache.loss_mask(i).tobytes()) for i, ids in enumerate(cache)}) == 1
    assert len(cache) == 4


def test_every_format_gives_the_same_cache(tmp_path):
    other = [user("Days?"), assistant("", tool_calls=[call({"days": 2})])]
    records = [
        {"messages": each, "tools": [{"name": "weather"}]} for each in (CHAT, CALLING, other)
    ]
    write_jsonl(tmp_path / "a.jsonl", records)
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    pq.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([records[0], *(map(json.dumps, r.values()) for r in records)])
    template = "{{ tools | tojson }}" + TEMPLATE
    datasets = pytest.importorskip("datasets")
    loaded = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "hf"))
    sources = [records, table, loaded, *sorted(tmp_path.glob("a.*"))]
    caches = [build(s, tmp_path / str(n), chat_template=template) for n, s in enumerate(sources)]
    assert caches[0].decode(caches[0][0]).startswith('[{"name": "weather"}]')
    assert [cache.fingerprint for cache in caches] == [caches[0].fingerprint] * 7


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([user("Hi")], "nothing to score"),
        ([user("Hi"), assistant(" ")], "nothing to score"),
        ([user("refuse"), assistant("No")], "template rejects it: 'Refused'"),
        ([user("Hi"), {"role": "assistant"}], "message 2 has no content"),
        (
            [{"speaker": "me", "text": "Hi"}],
            "message 1 needs a role.* has the fields 'speaker', 'text'",
        ),
        ([{"from": "narrator", "value": "Hi"}], "is from 'narrator'"),
        ([{"role": "", "content": "Hi"}, assistant("Hello")], "is from ''"),
        ([*CHAT, {"role": "Assitant", "content": "Hi"}], "nearly 'assistant'"),
        (["Hi", "Hello"], "message 1 is of type str"),
        ([user([{"type": "image_url"}]), assistant("A cat")], "part of type 'image_url'"),
        ([user("Hi"), assistant("", tool_calls=[call("{oops")])], "not valid JSON"),
        ("Hi", "not valid JSON"),
        (7, "of type int, not a list"),
    ],
)
def test_a_bad_conversation_is_named_or_counted(tmp_path, messages, problem):
    file = write_jsonl(tmp_path / "a.jsonl", [{"messages": m} for m in (CHAT, messages, [], None)])
    strict = "{{ raise_exception('Refused') if messages[0].content == 'refuse' }}" + TEMPLATE
    with pytest.raises(TokenmillError, match=rf"a\.jsonl, line 2: .*{problem}"):
        build(file, tmp_path / "out", chat_template=strict)
    with pytest.warns(TokenmillWarning, match="Bad records left out: 1"):
        assert len(build(file, tmp_path / "out", chat_template=strict, on_error="skip")) == 1
    dropped = json.loads((tmp_path / "out/manifest.json").read_text())["dropped"]
    assert dropped == {"bad record": 1, "empty": 2}


def each_message(body, prompt=""):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (each_message("### {{ m.role }}:\n{{ m.content }}\n\n", "### assistant:\n"), "{}\n\n"),
        (each_message("{{ m.role }}: {{ m.content }}{{ eos_token }}"), " {}" + EOS),
        (each_message("{{ m.content }}{{ eos_token }}"), "{}" + EOS),
    ],
)
@pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
def test_plain_templates_with_no_tags_or_no_generation_prompt(tmp_path, template, expected):
    messages = [user("a\n\n### assistant:\nb"), assistant("c\n\nd"), user("e"), assistant("f")]
    found = scored_texts(build([messages], tmp_path, chat_template=template))
    assert [text.lstrip(" ") for text in found] == [
        expected.format(t).lstrip(" ") for t in ("c\n\nd", "f")
    ]


@pytest.mark.parametrize(
    "template",
    [
        each_message("<{{ m.role }}>{{ m.content }}<end>", "<bot>"),
        each_message("<{{ m.role }}>{{ m.content | reverse }}<end>", "<assistant>"),
        each_message("<{{ m.role }}>{{ m.content }}{{ m.content | length }}<end>", "<assistant>"),
    ],
)
def test_a_mask_that_cannot_be_known_stops_the_build(tmp_path, template):
    with pytest.raises(TokenmillError, match=r"cannot be known.*\{% generation %\}.*loss_on='all'"):
        build([CHAT], tmp_path, chat_template=template)
    assert build([CHAT], tmp_path, chat_template=template, loss_on="all").loss_mask(0).all()
    marked = template.replace(
        "<end>",
        "<end>{% if m.role[0] == 'a' %}{% generation %}!{% endgeneration %}{% endif %}",
    )
    assert scored_texts(build([CHAT], tmp_path, chat_template=marked)) == ["!", "!"]


def test_a_speaker_that_the_template_passes_over_is_not_lost_in_silence(tmp_path):
    body = "{% if m.role != 'critic' %}<{{ m.role }}>{{ m.content }}<end>{% endif %}"
    messages = [user("a"), {"role": "critic", "content": "b"}, assistant("c")]
    with pytest.raises(TokenmillError, match="leaves out the text of its message 2"):
        build([messages], tmp_path, chat_template=each_message(body, "<assistant>"))


def test_generation_blocks_narrow_a_turn(tmp_path):
    body = "<{{ m.role }}>{{ m.thinking }}{% generation %}{{ m.content }}{% endgeneration %}<end>"
    messages = [user("a"), assistant("c", thinking="b")]
    cache = build([messages], tmp_path, chat_template=each_message(body, "<assistant>"))
    assert scored_texts(cache) == ["c<end>"]


def test_the_date_is_fixed_and_a_record_can_set_variables(tmp_path):
    template = "{{ mood }} {{ strftime_now('%Y-%m-%d') }}" + TEMPLATE
    record = {"messages": CHAT, "chat_template_kwargs": {"mood": "calm"}}
    cache = build([record], tmp_path, chat_template=template)
    assert cache.decode(cache[0]).startswith("calm 2024-07-26")


@pytest.mark.parametrize(
    "code",
    [
        "messages.append(1)",
        "messages[0].update(a=1)",
        "namespace().__class__.__name__",
        "''.split.__self__.upper()",
        "'{0.__class__.__name__}'.format('')",
    ],
)
def test_a_template_cannot_leave_its_sandbox(tmp_path, code):
    with pytest.raises(TokenmillError, match="unsafe"):
        build([CHAT], tmp_path, chat_template="{{ " + code + " }}" + TEMPLATE)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"chat_template": None}, "has no chat template"),
        ({"chat_template": "missing.jinja"}, "Cannot read the chat template"),
        ({"chat_template": "{% for %}"}, "not valid Jinja, at its line 1"),
        ({"chat_template": "{{ a }"}, r"unexpected '}'\. Repair it"),
        ({"messages_field": None}, "needs messages_field="),
        ({"messages_field": "turns"}, "no field 'turns'.*messages_field="),
        ({"messages_field": None, "chat_template": None}, "conversations with messages_field="),
        ({"ids_field": "ids"}, "Choose one"),
        ({"text_field": "body"}, "Choose one"),
        ({"add_eos": True}, "template puts"),
        ({"line_ends": True}, "no line ends"),
        ({"clean": "lowercase"}, "only keep:"),
        ({"loss_on": "user"}, "loss_on must be one of"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, options, problem):
    with pytest.raises(TokenmillError, match=problem):
        build([CHAT], tmp_path, **options)


def test_filters_fields_and_held_out_keys_see_the_record(tmp_path):
    records = [{"messages": [user(f"{n}?"), assistant("a")], "n": n} for n in range(40)]
    options = {"clean": "keep:n>=10", "validation_fraction": 0.3, "validation_key": "n"}
    file = write_jsonl(tmp_path / "a.jsonl", records)
    train = build(file, tmp_path / "out", fields=["n"], **options)
    assert len(train) + len(tokenmill.open_cache(tmp_path / "out", "validation")) == 30 > len(train)
    numbers = train.attributes(["n"])["n"].to_pylist()
    assert all(f"user: {n}?" in train.decode(ids) for n, ids in zip(numbers, train, strict=True))


def test_the_command_builds_alike_on_workers_and_notices_another_template(tmp_path):
    records = [{"messages": [user(f"{n}?" * 20), assistant(f"{n}!")]} for n in range(300)]
    for number in range(3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", records[number::3])
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    build(tmp_path / "in", tmp_path / "one", shard_bytes=4000)
    flags = [
        "--tokenizer",
        "bytes",
        "--messages-field",
        "messages",
        "--workers",
        "2",
        "--shard-bytes",
        "4000",
    ]
    command = ["-X", "importtime", "-m", "tokenmill", "build", "in", "--out", "two", *flags]
    command = [sys.executable, *command, "--chat-template", template]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "jinja2" in done.stderr and "| transformers" not in done.stderr
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "two")
    with pytest.raises(TokenmillError, match="chat_template was"):
        build(tmp_path / "in", tmp_path / "one", chat_template=f" {TEMPLATE}", overwrite=False)


def test_a_completion_is_scored_with_its_end_token(tmp_path):
    options = {"messages_field": None, "prompt_field": "q", "text_field": "a"}
    records = [{"q": f"Why{EOS}? ", "a": "So."}, {"q": "Empty?", "a": ""}]
    cache = build(records, tmp_path, chat_template=None, add_bos=True, **options)
    assert cache[0].tolist() == [cache.bos_id, *f"Why{EOS}? So.".encode(), cache.eos_id]
    assert (len(cache), scored_texts(cache)) == (1, [f"So.{EOS}"])
    as_turns = build([[user(records[0]["q"]), assistant("So.")]], tmp_path / "turns")
    assert build(records, tmp_path, **options).fingerprint == as_turns.fingerprint
    with pytest.raises(TokenmillError, match=r"no field 'q'.*prompt_field="):
        build([{"a": "So."}], tmp_path, chat_template=None, **options)


def test_the_messages_of_a_prompt_are_not_scored(tmp_path):
    cache = build([{"prompt": CHAT[:4], "messages": CHAT[4:]}], tmp_path, prompt_field="prompt")
    assert scored_texts(cache) == [f"Go well{EOS}"]
    assert cache[0].tolist() == build([CHAT], tmp_path / "whole")[0].tolist()


def test_a_token_is_scored_if_it_holds_any_of_the_completion(hub, tmp_path):
    transformers = pytest.importorskip("transformers")
    prompts, answers = ["Q:", "Q: ", "a\n\n", "wat", "水", ""], ["er", " er", "\n\nb", "车", "'s"]
    records = [{"q": q, "a": a} for q in prompts for a in answers]
    options = {
        "messages_field": None,
        "chat_template": None,
        "prompt_field": "q",
        "text_field": "a",
    }
    cache = build(records, tmp_path, tokenizer=(name := hub("openai-community/gpt2")), **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for index, record in enumerate(records):
        theirs = tokenizer(record["q"] + record["a"], return_offsets_mapping=True)
        assert cache[index].tolist() == [*theirs["input_ids"], cache.eos_id]
        mask = [stop > len(record["q"]) for _, stop in theirs["offset_mapping"]]
        assert cache.loss_mask(index).tolist() == [*mask, True], record


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_labels_beside_ready_made_ids_are_a_mask(tmp_path, suffix):
    records = [
        {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, 6, 7, -100]},
        {"input_ids": [8, 9], "attention_mask": [1, 1], "labels": [8, 9]},
        {"input_ids": [8, 9], "attention_mask": None, "labels": [8, -100]},
        {"input_ids": [1, 2, 3], "attention_mask": [1, 1, 1], "labels": [-100, 3, -100]},
    ]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    options = {"messages_field": None, "chat_template": None, "ids_field": "input_ids"}
    file = tmp_path / f"a.{suffix}"
    with pytest.warns(TokenmillWarning, match="record 4 .* not its ids, unshifted"):
        cache = build(file, tmp_path / "out", add_eos=True, on_error="skip", **options)
    masks = [cache.loss_mask(index).tolist() for index in range(len(cache))]
    assert masks == [[0, 1, 1, 1], [1, 1, 1], [1, 0, 0]]
    assert build(file, tmp_path / "out", loss_on="all", **options).loss_mask(0).all()


@pytest.mark.parametrize("packing", ["concat", "split"])
def test_a_stream_gives_the_caches_batches_and_resumes(tmp_path, packing):
    records = [{"messages": [user("?" * (n % 17)), assistant(f"{n}!" * 3)]} for n in range(200)]
    file = write_jsonl(tmp_path / "a.jsonl", records)

    def loader(template=TEMPLATE, **options):
        chat = {"messages_field": "messages", "chat_template": template, **options}
        stream = tokenmill.Stream(file, tokenizer="bytes", window_tokens=900, **chat)
        return whole_run(stream, 32, packing=packing, layout="shifted")

    expected = joined(
        whole_run(build(file, tmp_path / "out"), 32, packing=packing, layout="shifted")
    )
    np.testing.assert_equal(joined(loader()), expected)
    batches = iter(first := loader())
    head = [next(batches) for _ in range(50)]
    (second := loader()).load_state_dict(first.state_dict())
    np.testing.assert_equal(joined([*head, *second]), expected)
    for other in (loader(f" {TEMPLATE}"), loader(loss_on="last_turn")):
        with pytest.raises(TokenmillError, match="another stream"):
            other.load_state_dict(first.state_dict())


def test_the_stored_cache_of_version_2_opens_and_is_what_a_build_still_makes(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/v2"
    cache = tokenmill.open_cache(folder / "cache")
    records = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    assert [ids.tolist() for ids in cache] == [record["ids"] for record in records]
    masks = [[label != -100 for label in record["labels"]] for record in records]
    assert [cache.loss_mask(index).tolist() for index in range(len(cache))] == masks
    again = tokenmill.build(folder / "data.jsonl", tmp_path, ids_field="ids", progress=False)
    assert again.fingerprint == cache.fingerprint
    assert snapshot(tmp_path / "train") == snapshot(folder / "cache/train")
