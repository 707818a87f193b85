"""The rules by which C4 and RefinedWeb remove lines of a page, in DCLM's reading of each.

Raffel et al. 2020, section 2.2, and Penedo et al. 2023, appendix G.2.
"""

import re
from collections.abc import Callable

_LONGEST_WORD = 1000
_CITATION = re.compile(r"\[(?:\d*|edit|citation needed)\]")
_NOTICES = (
    *("javascript", "terms of use", "privacy policy", "cookie policy"),
    *("uses cookies", "use of cookies", "use cookies"),
)

_NOT_CAPITALS = bytes(code for code in range(256) if not chr(code).isupper())
_COUNTER = re.compile(
    r"\W*\d[\d,.]*[kmb]?\s+(?:likes|shares|comments|retweets|reposts|quotes|bookmarks|upvotes"
    r"|downvotes|downloads|views|followers)\W*",
    re.IGNORECASE,
)
_MOST_WORDS_AROUND_A_PHRASE = 10
_PHRASES = {
    "items in cart": re.compile(r"\s?items in cart", re.IGNORECASE),
    "read more...": re.compile(r"\s?read more\.\.\.$", re.IGNORECASE),
    "sign-in": re.compile(r"^sign-in\s?", re.IGNORECASE),
}


def c4_lines(text: str, fewest_words: int = 5) -> str:
    """Keep the lines that read as sentences and are no notices, without their citations."""
    text = _CITATION.sub("", _without_lines(text, _has_long_word))

    def is_unfit(line: str) -> bool:
        return not _ends_sentence(line) or _is_shorter(line, fewest_words) or _is_notice(line)

    return _without_lines(text, is_unfit).strip()


def refinedweb_lines(text: str, most_removed: float | None = None) -> str | None:
    """Remove shouted lines, counters, single words and prompts to click.

    Return None if that takes more than a share `most_removed` of the words.
    """
    kept = _without_lines(text, _is_mostly_capitals).strip()
    kept = _without_lines(kept, str.isdigit).strip()
    kept = _without_lines(kept, _COUNTER.fullmatch).strip()
    kept = _without_lines(kept, lambda line: _is_shorter(line, 2)).strip()
    for phrase, pattern in _PHRASES.items():
        if phrase in kept.lower():
            kept = _without_phrase(kept, pattern).strip()
    if most_removed is not None:
        before = _count_words(text)
        if not before or (before - _count_words(kept)) / before > most_removed:
            return None
    return kept


LINE_RULES: dict[str, Callable[[str], str | None]] = {
    "c4-lines": c4_lines,
    "refinedweb-lines": refinedweb_lines,
}


def _without_lines(text: str, is_unfit: Callable[[str], object]) -> str:
    """Empty lines stay, since they part paragraphs."""
    return "\n".join([line for line in text.split("\n") if not (line and is_unfit(line))])


def _has_long_word(line: str) -> bool:
    return len(line) > _LONGEST_WORD and max(map(len, line.split()), default=0) > _LONGEST_WORD


def _ends_sentence(line: str) -> bool:
    line = line.rstrip()
    return line.endswith((".", "!", "?", '"')) and not line.endswith("...")


def _is_shorter(line: str, words: int) -> bool:
    return len(line.split(maxsplit=words - 1)) < words


def _is_notice(line: str) -> bool:
    return any(map(line.lower().__contains__, _NOTICES))


def _is_mostly_capitals(line: str) -> bool:
    if line.isascii():  # ten times as fast
        return 2 * len(line.encode().translate(None, _NOT_CAPITALS)) > len(line)
    return 2 * sum(map(str.isupper, line)) > len(line)


def _without_phrase(text: str, pattern: re.Pattern[str]) -> str:
    """Cut a phrase out of the short lines, and remove those that it leaves blank."""
    lines = []
    for line in text.split("\n"):
        is_short = _is_shorter(line, _MOST_WORDS_AROUND_A_PHRASE + 1)
        left = pattern.sub("", line) if is_short else line
        if not line or left.strip():
            lines.append(left)
    return "\n".join(lines)


def _count_words(text: str) -> int:
    return sum(word[0].isalnum() for word in text.split())
