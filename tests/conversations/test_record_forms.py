"""What other tools mean by a record's fields is honoured or refused, and no text is lost."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import snapshot, write_jsonl
from support.commands import run
from support.conversations import (
    TEMPLATE,
    TOOLS,
    assistant,
    build,
    call,
    scored_texts,
    system,
    tool,
    user,
)

from tokenmill import TokenmillError, TokenmillWarning

# It prints tools and reasoning too.
FULL = "{{ tools | tojson if tools }}" + TEMPLATE.replace(
    "{{ text | trim }}", "{{ m.reasoning_content }}{{ text | trim }}"
)
ASK, SAY = user("Rain?"), assistant("No.")
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLS = [call(CALL["arguments"])]
QA = {"prompt_field": "instruction", "messages_field": "output"}


def documents(cache):
    return [(cache.decode(ids), scored_texts(cache, index)) for index, ids in enumerate(cache)]


def text(value, **more):
    return {"type": "text", "text": value, **more}


def calling(**more):
    return {"role": "tool_call", "content": json.dumps(CALL), **more}


UNSCORED = [ASK, assistant("Yes.", weight=0), ASK, SAY]
SAME = [
    *(
        ([ASK, assistant("Yes.", **switch), ASK, assistant("No.", train=True)], UNSCORED)
        for switch in (
            {"train": False},
            {"training": False},
            {"weight": "0"},
            {"loss": "false"},
            {"loss_weight": 0.0},
            {"loss_scale": 0},
            {"loss_mask": 0},
            {"step_loss_mask": 0},
            {"trainable": False},
            {"masked": True},
        )
    ),
    ([ASK, assistant([text("Yes.", train=False)]), ASK, SAY], UNSCORED),
    ([ASK | {"weight": 1}, ASK | {"loss_weight": 0}, SAY | {"loss_weight": 1}], [ASK, ASK, SAY]),
    ([user([{"type": "text", "value": "Rain?"}]), assistant([{"content": "No."}])], [ASK, SAY]),
    ([ASK | {"masked": True}, SAY | {"masked": False}], [ASK, SAY]),
    ({"messages": [ASK, SAY], "chat_template_kwargs": {"effort": "low", "xml": []}}, [ASK, SAY]),
    ([ASK, assistant(None, refusal="No.")], [ASK, SAY]),
    *(
        ([ASK, assistant([part, text("No.")])], [ASK, assistant("No.", reasoning_content="Dry.")])
        for part in (
            {"type": "thinking", "thinking": "Dry."},
            {"type": "thinking", "thinking": [text("Dry.")]},
            {"type": "reasoning", "value": "Dry."},
        )
    ),
    (
        [
            ASK,
            assistant("Wait."),
            calling(),
            calling(),
            {"role": "tool_response", "content": "0"},
            SAY,
        ],
        [ASK, assistant("Wait.", tool_calls=CALLS * 2), tool("0"), SAY],
    ),
    (
        [ASK, calling(loss=False), tool({"type": "trip", "train": "ICE"}), SAY],
        [
            ASK,
            assistant("", tool_calls=CALLS, weight=0),
            tool('{"type": "trip", "train": "ICE"}'),
            SAY,
        ],
    ),
    (
        [ASK, assistant([{"type": "tool_call", "value": json.dumps(CALL)}]), tool([0, "é"]), SAY],
        [ASK, assistant("", tool_calls=CALLS), tool('[0, "é"]'), SAY],
    ),
    ([ASK, assistant("No.", thought="Dry.")], [ASK, assistant("No.", reasoning_content="Dry.")]),
    ([ASK, assistant("Dry. No.", thought="Dry.")], [ASK, assistant("Dry. No.")]),
    *(
        (
            [ASK, SAY, {"from": role, "value": f"<think>Dry.</think>\n{json.dumps(CALL)}"}],
            [ASK, SAY, assistant("<think>Dry.</think>\n", tool_calls=CALLS)],
        )
        for role in ("function_call", "tool_call")
    ),
    (
        {"messages": [system("Hush."), ASK, SAY], "history": [["Sun?", "Yes."]]},
        [system("Hush."), user("Sun?"), assistant("Yes."), ASK, SAY],
    ),
    ({"messages": [ASK, SAY] * 2, "history": [["Rain?", "No."]]}, [ASK, SAY] * 2),
    ({"messages": [ASK, SAY], "history": "v2", "documents": ["doc-1", 2]}, [ASK, SAY]),
    (
        {"messages": [user("It is dry. Rain?"), SAY], "documents": [{"text": "It is dry."}]},
        [user("It is dry. Rain?"), SAY],
    ),
    ({"messages": [ASK, SAY], "system": "Hush."}, [system("Hush."), ASK, SAY]),
    ({"messages": [ASK, SAY], "System_Prompt": "Hush."}, [system("Hush."), ASK, SAY]),
    ({"messages": [system("Hush."), ASK, SAY], "system": "Hush."}, [system("Hush."), ASK, SAY]),
    ({"messages": [ASK, SAY], "tool_defs": TOOLS}, {"messages": [ASK, SAY], "tools": TOOLS}),
    (
        {"messages": [ASK, SAY], "functions": [TOOLS[0]["function"]]},
        {"messages": [ASK, SAY], "tools": TOOLS},
    ),
    (
        {"messages": [ASK | {"id": 3}, SAY], "images": [], "label": "x", "prompt": "Rain?"},
        [ASK, SAY],
    ),
]


@pytest.mark.parametrize(("record", "plain"), SAME)
def test_a_record_gives_what_its_plain_form_does(tmp_path, record, plain):
    first, second = documents(build([record, plain], tmp_path, chat_template=FULL))
    assert first == second


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ([ASK, assistant("No.", weight=0.5)], "only 0 or 1"),
        ([ASK, assistant("No.", weight=1, train=False)], "partly"),
        ([ASK, assistant([text("a", train=False), text("b")])], "partly"),
        ([ASK, assistant("No.", train_detail=[{"train": False}])], "train_detail"),
        ([ASK | {"train": True}, SAY], "not the assistant's"),
    ],
)
def test_a_loss_that_a_mask_of_turns_cannot_hold_is_refused(tmp_path, record, problem):
    with pytest.raises(TokenmillError, match=f"{problem}.*loss_on='all'"):
        build([record], tmp_path)
    assert build([record], tmp_path, loss_on="all").loss_mask(0).all()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"images": ["a.png"]}, "'images', and only text"),
        ({"label": False}, "should not give"),
        ({"messages": [ASK | {"images": ["a.png"]}, SAY]}, "'images', and only text"),
        ({"messages": [system("a"), ASK, SAY], "system": "b"}, "differs from its own"),
        ({"messages": [SAY], "prompt": "Rain?"}, "answer its 'prompt'"),
        ({"messages": [ASK, SAY, ASK], "chosen": SAY}, "'chosen' answers"),
        ({"messages": [ASK, SAY, ASK], "output": "No."}, "'output' answers"),
        ({"chat_template_kwargs": {"custom_instructions": "Be brief."}}, "leaves out.*'custom"),
        ({"chat_template_kwargs": {"xml_tools": ["weather"]}}, "leaves out.*'xml_tools'"),
        ({"documents": [{"title": "a", "text": "It is dry."}]}, "leaves out its documents"),
        ({"history": "We spoke of the sun."}, "its 'history'"),
    ],
)
def test_a_record_that_would_lose_a_part_is_bad(tmp_path, suffix, record, problem):
    records = [{"messages": [ASK, SAY]} | record]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with pytest.raises(TokenmillError, match=problem):
        build(tmp_path / f"a.{suffix}", tmp_path / "out")


@pytest.mark.parametrize("loss_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("record", "edit", "lost"),
    [
        ({"messages": [ASK, SAY], "tools": TOOLS}, ("", ""), "its tools"),
        (
            [ASK, assistant("No.", thinking="Dry.")],
            ("", ""),
            "reasoning of its message 2",
        ),
        ([ASK, assistant("<think>Dry.</think>No."), ASK], ("", ""), "reasoning or other text"),
        ([ASK, assistant("Hm<think>a</think>No."), ASK, SAY], ("", ""), "text of its message 2"),
        ([user("Is </think> a tag?"), SAY], ("", ""), "text of its message 1"),
        (
            [system("role"), ASK, SAY],
            ("in messages", "in messages if m.role != 'system'"),
            "text of its message 1",
        ),
        ([ASK, assistant("No. " * 9)], ("text | trim", "text[:20]"), "text of its message 2"),
        (
            [ASK, assistant("", tool_calls=CALLS * 2)],
            ("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "tool calls",
        ),
        (
            [ASK, assistant("", tool_calls=CALLS)],
            ("call.function.arguments | tojson", "''"),
            "tool calls",
        ),
    ],
)
def test_text_that_the_template_leaves_out_makes_a_record_bad(
    tmp_path, record, edit, lost, loss_on
):
    template = TEMPLATE.replace(*edit)
    template = template.replace("{% if not loop.last %}", "{% if true %}")
    with pytest.raises(TokenmillError, match=f"leaves out (the )?{lost}"):
        build([record], tmp_path, chat_template=template, loss_on=loss_on)


def test_a_variable_that_the_template_knows_may_hold_text(tmp_path):
    record = {"messages": [ASK, SAY], "chat_template_kwargs": {"persona": "Be brief."}}
    cache = build([record], tmp_path, chat_template="{{ persona }}" + TEMPLATE)
    assert cache.decode(cache[0]).startswith("Be brief.")


def test_documents_go_to_the_template(tmp_path):
    given = [{"text": "It is dry."}], ["It is dry."], "It is dry.", '[{"text": "It is dry."}]'
    records = [{"messages": [ASK, SAY], "documents": each} for each in given]
    template = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + TEMPLATE
    [(plain, scored)] = documents(build([[ASK, SAY]], tmp_path / "plain"))
    cache = build(records, tmp_path / "out", chat_template=template)
    assert documents(cache) == [("It is dry." + plain, scored)] * 4
    with pytest.raises(TokenmillError, match="leaves out its documents"):
        build(records, tmp_path / "out", chat_template="{# documents #}" + TEMPLATE)


def test_a_context_joins_any_prompt_that_lacks_it(tmp_path):
    def built(*changes):
        records = [{"q": "Rain?", "a": "No.", "context": "It is dry."} | each for each in changes]
        options = {"prompt_field": "q", "text_field": "a", "messages_field": None}
        return [
            text for text, _ in documents(build(records, tmp_path, chat_template=None, **options))
        ]

    found = built({}, {"q": "It is dry. Rain?"}, {"context": "weather"})
    assert found == ["Rain?\nIt is dry.No.<eos>", "It is dry. Rain?No.<eos>", "Rain?No.<eos>"]
    for change in ({"context": ["It is dry."]}, {"q": [ASK]}, {"q": json.dumps([ASK])}):
        with pytest.raises(TokenmillError, match="'context' would be left out"):
            built(change)
    with pytest.raises(TokenmillError, match="'documents' has no place"):
        built({"documents": ["It is wet."]})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"images": ["SECRET"]}, "it has 'images', and only text"),
        ([ASK | {"audio": "SECRET"}, SAY], "has 'audio', and only text"),
        ([user([{"type": "SECRET"}]), SAY], "only text can be tokenized"),
        ([user([{"type": "text"}]), SAY], "no text in its text, value or content"),
        ([{"from": "SECRET", "value": "a"}, SAY], "needs a role"),
        ([ASK, SAY | {"weight": "SECRET"}], "the 'weight' of its message 2"),
        ([ASK, SAY | {"train_detail": ["SECRET"]}], "'train_detail', and only whole turns"),
        ({"chat_template_kwargs": {"SECRET": "a b"}}, "leaves out text in its chat_template_kw"),
    ],
)
def test_a_skipped_record_is_listed_with_its_cause_and_none_of_its_text(tmp_path, record, cause):
    record = {"messages": [ASK, SAY]} | record if isinstance(record, dict) else record
    with pytest.warns(TokenmillWarning, match=cause):
        build([[ASK, SAY], record], tmp_path, on_error="skip")
    assert not any(b"SECRET" in data for data in snapshot(tmp_path).values() if data)


def test_tools_that_a_data_frame_saved_as_nan_are_absent(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"messages": [ASK, SAY], "tools": float("nan")}])
    cache = build(tmp_path / "a.jsonl", tmp_path / "out")
    assert documents(cache) == documents(build([[ASK, SAY]], tmp_path / "plain"))


def test_the_reasoning_of_earlier_turns_may_go(tmp_path):
    earlier = [assistant("<think>a</think>No."), assistant("a</think>No."), SAY | {"thinking": "a"}]
    found = documents(build([[ASK, each, ASK, SAY] for each in [*earlier, SAY]], tmp_path))
    assert found == [found[-1]] * 4


def test_a_last_turn_gets_the_tag_at_which_a_model_stops(tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += "{{ '<assistant>' if add_generation_prompt }}"
    cache = build([[ASK, SAY, ASK, SAY]], tmp_path, chat_template=template)
    assert documents(cache) == [("<user>Rain?<assistant>No." * 2 + "<user>", ["No.<user>"] * 2)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_alpacas_input_system_and_history(tmp_path, suffix):
    bare = {"instruction": "Add.", "input": "", "output": "3", "system": None, "history": []}
    records = [bare, bare | {"input": "1 2"}, bare | {"system": "Hush.", "history": [["a", "b"]]}]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    plain = [
        [user("Add."), assistant("3")],
        [user("Add.\n1 2"), assistant("3")],
        [system("Hush."), user("a"), assistant("b"), user("Add."), assistant("3")],
    ]
    cache = build(tmp_path / f"a.{suffix}", tmp_path / "out", **QA)
    assert documents(cache) == documents(build(plain, tmp_path / "plain"))
    joined = QA | {"messages_field": None, "chat_template": None, "text_field": "output"}
    cache = build(records[1:2], tmp_path / "joined", **joined)
    assert documents(cache) == [("Add.\n1 23<eos>", ["3<eos>"])]
    with pytest.raises(TokenmillError, match="'system' has no place"):
        build(records, tmp_path / "joined", **joined)


def test_a_prompt_that_its_answer_repeats_is_there_once(tmp_path):
    records = [{"prompt": "Rain?", "chosen": chosen} for chosen in ([ASK, SAY], SAY, "No.")]
    found = documents(build(records, tmp_path, prompt_field="prompt", messages_field="chosen"))
    assert found == documents(build([[ASK, SAY]] * 3, tmp_path / "plain"))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_fields_beside_nested_messages(tmp_path, suffix):
    records = [{"chat": {"turns": [ASK, SAY], "system": "Hush."}}]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    cache = build(tmp_path / f"a.{suffix}", tmp_path / "out", messages_field="chat.turns")
    assert documents(cache) == documents(build([[system("Hush."), ASK, SAY]], tmp_path / "plain"))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dicts", "table"])
def test_info_names_the_fields_that_were_not_read(tmp_path, kind):
    messages = [ASK | {"lang": "SECRET"}, SAY | {"train": True}]
    records = [{"messages": messages, "system": "a", "source": "SECRET", "n": 1}]
    write_jsonl(tmp_path / "a.jsonl", records)
    pq.write_table(table := pa.Table.from_pylist(records), tmp_path / "a.parquet")
    source = {"dicts": records, "table": table}.get(kind, tmp_path / f"a.{kind}")
    build(source, tmp_path / "out", fields=["n"])
    shown = run("info", tmp_path / "out").stdout
    assert "fields not read: messages.lang, source\n" in shown and "SECRET" not in shown
