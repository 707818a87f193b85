"""Conversations for tests, and a small chat template of our own."""

import itertools

import tokenmill

# With the `bytes` tokenizer. Like many real ones, it trims text and drops earlier reasoning.
TEMPLATE = """\
{% for m in messages %}
{% set text = m.content | default('') %}
{% if not loop.last %}{% set text = text.split('</think>')[-1] %}{% endif %}
{{ bos_token }}{{ m.role }}: {{ text | trim }}
{%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}
{%- endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant: {% endif %}
"""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The forecast.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tool(text, id="call00001"):
    return {"role": "tool", "content": text, "tool_call_id": id}


def call(arguments, id="call00001"):
    return {"type": "function", "id": id, "function": {"name": "weather", "arguments": arguments}}


def build(records, out, **options):
    """A cache of records, or of lists of messages."""
    if isinstance(records, list):
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
    settings = {"tokenizer": "bytes", "messages_field": "messages", "chat_template": TEMPLATE}
    quiet = {"progress": False, "workers": 1, "overwrite": True}
    return tokenmill.build(records, out, **settings | quiet | options)


def scored_texts(cache, index=0):
    """The text of each run of scored tokens."""
    runs = itertools.groupby(zip(cache[index], cache.loss_mask(index), strict=True), lambda t: t[1])
    return [cache.decode([id_ for id_, _ in run]) for scored, run in runs if scored]
