"""Undoing the escapes of JSON and HTML, so that text inside a tool call has its own words."""

import html
import re

# JSON inside JSON doubles each backslash, so any number of them starts an escape. The look back
# keeps a long run of them from being read again from each one. A tokenizer such as BERT's
# decodes with spaces around each mark.
_BACKSLASHES = r"\\(?<!\\\\)\\*+ ?"
_SPACE = re.compile(_BACKSLASHES + "[nrt]")
_CHARACTER = re.compile(_BACKSLASHES + "(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))")
_ENTITY = re.compile(r"&#?\w{1,8};|& (?:# )?\w{1,8} ?;")


def unescaped(text: str) -> str:
    r"""The text with characters in place of their escapes.

    A backslash of the text's own, as in `\times`, cannot be told from an escape. So both an item
    and a document must go through this, which changes them alike.
    """
    if "\\" in text:
        text, count = _CHARACTER.subn(_character, _SPACE.sub(" ", text))
        if count:  # JSON writes a character beyond U+FFFF as two halves
            text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return _ENTITY.sub(_entity, text) if "&" in text else text


def _entity(entity: re.Match[str]) -> str:
    return html.unescape(entity[0].replace(" ", ""))


def _character(escape: re.Match[str]) -> str:
    return chr(int(escape[1] or escape[2], 16))
