"""Functions from text to text."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, partial

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_SPACED_EQUALS = re.compile(r"=(?: =)+")


def strip_accents(text: str) -> str:
    """Remove combining marks. What else was decomposed, such as Hangul, is put together again."""
    if text.isascii():
        return text
    bare = _NOT_ASCII.sub(lambda match: _unless_mark(match[0]), unicodedata.normalize("NFD", text))
    return unicodedata.normalize("NFC", bare)


@cache
def _unless_mark(character: str) -> str:
    return "" if unicodedata.category(character) == "Mn" else character


def keep_ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()


def plain_quotes(text: str) -> str:
    return text.replace("``", '"').replace("''", '"')


def remove_whitespace(text: str) -> str:
    return "".join(text.split())


def electra_lines(text: str, shortest: int = 0) -> str:
    """Drop lines that are blank or short, strip the others, and delete `()`."""
    lines = (line for line in _LINE_BREAK.split(text) if len(line) >= shortest)
    return "\n".join(filter(None, (line.replace("()", "").strip() for line in lines)))


def undo_wikitext(text: str) -> str:
    """Undo the spacing that WikiText's tokenizer put around punctuation."""
    text = text.replace("s '", "s'")
    for mark in "-,.":
        text = text.replace(f" @{mark}@ ", mark)
    for mark in ":;.!?,":
        text = text.replace(f" {mark} ", f"{mark} ")
    for opening, closing in ("()", "[]", "{}", '""', "''"):
        text = _tighten(text, opening, closing)
    text = _SPACED_EQUALS.sub(lambda match: match[0].replace(" ", ""), text)
    for old, new in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        text = text.replace(old, new)
    return text


def _tighten(text: str, opening: str, closing: str) -> str:
    """Remove the whitespace just inside each pair of brackets or quotes."""
    pair = f"{re.escape(opening)}([^{re.escape(closing)}]*){re.escape(closing)}"
    end = text.rfind(closing) + 1  # brackets that never close would each be searched to the end
    return re.sub(pair, lambda match: opening + match[1].strip() + closing, text[:end]) + text[end:]


TRANSFORMS: dict[str, Callable[[str], str]] = {
    "nfc": partial(unicodedata.normalize, "NFC"),
    "nfd": partial(unicodedata.normalize, "NFD"),
    "nfkc": partial(unicodedata.normalize, "NFKC"),
    "nfkd": partial(unicodedata.normalize, "NFKD"),
    "lowercase": str.lower,
    "strip-accents": strip_accents,
    "ascii": keep_ascii,
    "quotes": plain_quotes,
    "collapse-spaces": partial(re.compile("  +").sub, " "),
    "remove-whitespace": remove_whitespace,
    "wikitext": undo_wikitext,
    "electra-lines": electra_lines,
}
