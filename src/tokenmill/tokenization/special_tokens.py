"""Which token plays which role, and what goes around each document."""

from collections.abc import Mapping
from typing import Any

import msgspec
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.tokenization.backends.backend import TokenTable
from tokenmill.tokenization.transformers_config import (
    CONFIG_FILE,
    MAP_FILE,
    MODEL_FILE,
    read_config,
)
from tokenmill.tokenization.vocabulary import Vocabulary

ROLES = ("bos", "eos", "pad", "cls", "sep", "mask", "unk")

# Roles that a special token's name settles. A wrong end token would spoil every document,
# so that one is never guessed.
_ROLES_BY_NAME = ("pad", "cls", "sep", "mask", "unk")


def vocabulary_of(
    backend: str,
    table: TokenTable,
    files: Mapping[str, bytes],
    *,
    eos: str | None,
    add_bos: bool | None,
    add_eos: bool | None,
) -> Vocabulary:
    """The vocabulary. By default a document is the template, ending in exactly one end token."""
    tokens = table.tokens
    ids = dict(zip(tokens.values(), tokens, strict=True))
    roles = _roles(table, ids, files)
    specials = {*table.special_ids, *roles.values(), *table.before, *table.after}
    before, after = table.before, table.after

    if eos is not None:
        if eos not in ids:
            raise TokenmillError(
                f"{option('eos', text=repr(eos))} is not one of its tokens. "
                f"{_listed(specials, tokens)}"
            )
        roles["eos"] = ids[eos]
        specials.add(ids[eos])
        if ids[eos] not in after:
            after = (*after[:-1], ids[eos])
    elif after and roles.get("eos") not in after:
        roles["eos"] = after[-1]

    if add_eos is False:
        after = ()
    elif "eos" in roles:
        after = tuple(dict.fromkeys(after)) or (roles["eos"],)
    else:
        raise TokenmillError(
            "None of its files says which token ends a document. Name one with "
            f"{option('eos', text='TOKEN')}, or pass {option('add_eos', False)} for none. "
            f"{_listed(specials, tokens)}"
        )

    if add_bos is False:
        before = ()
    elif add_bos and not before:
        if "bos" not in roles and "cls" not in roles:
            raise TokenmillError(
                f"It has no BOS or CLS token, so leave out {option('add_bos', True)}."
            )
        before = (roles["bos" if "bos" in roles else "cls"],)

    if not specials <= tokens.keys():
        raise TokenmillError(
            f"Its template uses the id {min(specials - tokens.keys())}, which is not in its "
            "vocabulary. Add that token to the tokenizer, or correct the template."
        )
    order = sorted(tokens)
    serialized = msgspec.json.encode([order, [tokens[id_] for id_ in order]])
    role_ids: dict[str, Any] = {f"{role}_id": roles.get(role) for role in ROLES}
    return Vocabulary(
        size=order[-1] + 1,
        kind=backend,
        digest=xxhash.xxh3_128_hexdigest(serialized),
        before=tuple(dict.fromkeys(before)),
        after=after,
        special_ids=tuple(sorted(specials)),
        **role_ids,
    )


def config_file(vocabulary: Vocabulary, tokens: Mapping[int, str]) -> bytes:
    """A tokenizer_config.json that names the roles, so that a stored tokenizer loads again."""
    ids = {role: getattr(vocabulary, f"{role}_id") for role in ROLES}
    config = {f"{role}_token": tokens[id_] for role, id_ in ids.items() if id_ is not None}
    if vocabulary.kind == "tokenizers":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return msgspec.json.format(msgspec.json.encode(config, order="sorted"))


def _roles(table: TokenTable, ids: Mapping[str, int], files: Mapping[str, bytes]) -> dict[str, int]:
    """The id of each role, such as `eos`. Each source overrides those before it."""
    roles = {
        role: ids[name]
        for role in _ROLES_BY_NAME
        for name in (f"<{role}>", f"[{role.upper()}]")
        if ids.get(name) in table.special_ids
    }
    if "mask" in roles and len(table.before) == len(table.after) == 1:
        roles |= {"cls": table.before[0], "sep": table.after[0]}

    model = read_config(files, MODEL_FILE)
    for role in ROLES:
        id_ = model.get(f"{role}_token_id")
        id_ = id_[0] if isinstance(id_, list) and id_ else id_
        # A model's configuration often keeps the default ids of another tokenizer.
        if isinstance(id_, int) and id_ in table.special_ids:
            roles[role] = id_

    roles |= {role: id_ for role, id_ in table.roles.items() if role in ROLES}
    for name in (MAP_FILE, CONFIG_FILE):
        settings = read_config(files, name)
        for role in ROLES:
            token = settings.get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and token in ids:
                roles[role] = ids[token]
    return roles


def _listed(specials: set[int], tokens: Mapping[int, str]) -> str:
    names = [repr(tokens[id_]) for id_ in sorted(specials & tokens.keys())]
    if not names:
        return "It has no special tokens."
    more = " and more" if len(names) > 12 else ""
    return f"Its special tokens are {', '.join(names[:12])}{more}."
