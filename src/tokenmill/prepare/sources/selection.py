"""Which of the files in a folder are the corpus, by their names and sizes."""

import posixpath
from collections.abc import Mapping

from tokenmill.prepare.sources.names import ARCHIVES, TEXTUAL, parse_format, type_of, why_not_data
from tokenmill.prepare.sources.splits import text_splits


def not_corpus(sizes: Mapping[str, int], format: str | None) -> dict[str, str]:
    """The files to pass over, each with the reason."""
    # Hidden folders get this far only where a glob asks for them.
    reasons = {name: why for name in sizes if (why := why_not_data(posixpath.basename(name)))}
    types = {name: type_of(name) for name in sizes if name not in reasons}
    if format is not None:
        chosen = parse_format(format).format
        alike = TEXTUAL if chosen == "text" else {"json", "jsonl"} if "json" in str(chosen) else ()
        others = [n for n, t in types.items() if t.format not in (chosen, None, *alike, *ARCHIVES)]
        return reasons | dict.fromkeys(
            others * (len(others) < len(types)), f"not named as {chosen}"
        )
    code = [sizes[name] for name, t in types.items() if t.code]
    data = [sizes[name] for name, t in types.items() if t.format not in ("text", None)]
    data += [sizes[name] for name in text_splits(types)]
    source_tree = len(code) > len(data) and (sum(code) > sum(data) or len(code) > 10 * len(data))
    for name, (named_format, compression, is_code) in types.items():
        if named_format is None and (source_tree or not compression):
            reasons[name] = "its name does not tell its format"
        elif is_code and not source_tree:
            reasons[name] = "code or notes among data files"
        elif source_tree and named_format != "text":
            reasons[name] = "a data file among source code"
    return reasons
