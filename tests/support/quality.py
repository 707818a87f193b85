"""A slow twin of the quality rules, on strings. It shares only the classes of characters."""

import re
from collections import Counter

from tokenmill.prepare.annotators.quality import characters as c

QUOTES = "'\"`," + c.APOSTROPHE + c.QUOTE
PEELED = ":;!?()[]{}<>_#*&" + QUOTES + c.DASH
ABBREVIATION = (
    r"[a-z]|Mrs?|Ms|Dr|Prof|Jr|St|Mt|Gen|Gov|Sen|Rep|Rev|Inc|Ltd|[Cc]o|Corp|Bros|vs|[Ee]\.g|[Ii]\.e"
    r"|[ap]\.m|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
)
STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
POLICY = "terms of use|privacy policy|cookie policy|use(s| of)? cookies"


def one_of(*classes):
    return f"[{re.escape(''.join(classes))}]"


LETTER, ALPHANUMERIC = one_of(c.LETTERS), one_of(c.LETTERS, c.DIGITS)
LOWER, UPPER, RUN = one_of(c.LOWER), one_of(c.UPPER), f"[^{re.escape(c.SPACES)}]+"


def classes(text):
    return "".join(each if each.isascii() else chr(c.class_of(ord(each))) for each in text)


def cuts(run):
    """Where the words of something between whitespace start and stop."""

    def places(pattern):
        return {at for match in re.finditer(pattern, run) for at in range(*match.span())}

    always = places(rf"\.\.+|{one_of(c.ELLIPSIS, c.PICTURE)}")
    full_stops = {
        at
        for at in places(
            rf"(?<={one_of(c.LOWER, c.DIGITS, PEELED, '%-+')})\.|(?<={UPPER}{UPPER})\."
        )
        if not re.fullmatch(ABBREVIATION, re.split(one_of('(["', c.QUOTE), run[:at])[-1])
    }
    opening = always | places(rf"{one_of(PEELED, '%=$')}|\+(?![0-9])")
    closing = always | full_stops | places(rf"{one_of(PEELED)}|(?<=[0-9])[+$%]")
    alone = always | {at for at in opening if opening >= {*range(at)}}
    alone |= {at for at in closing if closing >= {*range(at, len(run))}}
    if not re.match(rf"[^./]*(://|{ALPHANUMERIC}\.{LOWER}{LOWER})", run):
        alone |= places(rf"(?<={ALPHANUMERIC}){one_of('-~', c.DASH)}{{1,3}}(?={LETTER})")
        alone |= places(r"(?<=[0-9])[-+*^](?=[-0-9])")
        alone |= places(rf"(?<={LETTER}),(?={LETTER})|(?<={ALPHANUMERIC})[:<>=/](?={LETTER})")
        between = rf"(?<={one_of(c.LOWER, QUOTES)})\.(?={one_of(c.UPPER, QUOTES)})"
        alone |= full_stops & places(between)
    found = (alone | {at + 1 for at in alone}) - places(r"(?<=\.)\.|(?<=-)-")
    mark = one_of("'", c.APOSTROPHE)
    endings = rf"(?=(n{mark}t|(?<={LETTER}){mark}([sSmd]|ll|re|ve))(?!{ALPHANUMERIC}))"
    return sorted({0, len(run), *found, *(each.start() for each in re.finditer(endings, run))})


def words_of(text):
    found = []
    for run in re.finditer(RUN, classes(text)):
        edges = [run.start() + at for at in cuts(run[0])]
        found += map(text.__getitem__, map(slice, edges, edges[1:]))
    return found


def is_mark(word):
    return not classes(word).strip(c.PUNCTUATION)


def stripped(line):
    runs = list(re.finditer(RUN, classes(line)))
    return line[runs[0].start() : runs[-1].end()] if runs else ""


def repeats(items):
    return [item for place, item in enumerate(items) if item in items[:place]]


def share(part, whole):
    return part / max(whole, 1)


def size(items):
    return sum(map(len, items))


def gopher(text, words):
    real = [word for word in words if not is_mark(word)]
    lines = [classes(stripped(line)) for line in text.removesuffix("\n").split("\n")]
    alphabetic = [word for word in words if re.search(LETTER, classes(word))]
    return {
        "gopher_words": len(real),
        "gopher_word_length": share(size(real), len(real)),
        "gopher_hashes": share(text.count("#"), len(words)),
        "gopher_ellipses": share(text.count("...") + text.count("…"), len(words)),
        "gopher_bullet_lines": share(sum(s.startswith(("-", c.BULLET)) for s in lines), len(lines)),
        "gopher_ellipsis_lines": share(
            sum(s.endswith(("...", c.ELLIPSIS)) for s in lines), len(lines)
        ),
        "gopher_alphabetic_words": share(len(alphabetic), len(words)),
        "gopher_stop_words": len(STOP_WORDS & {*words}),
    }


def repetition(text, words):
    signals = {}
    for unit, gap in {"line": r"\n+", "paragraph": r"\n\n+"}.items():
        own = [each for each in re.split(gap, text.strip("\n")) if each]
        signals[f"gopher_repeated_{unit}s"] = share(len(repeats(own)), len(own))
        signals[f"gopher_repeated_{unit}_characters"] = share(size(repeats(own)), len(text))
    for n in range(2, 11):
        grams = [" ".join(words[at : at + n]) for at in range(len(words) - n + 1)]
        if n < 5:
            top = sum(len(gram) * copies for gram, copies in Counter(grams).most_common(1))
            signals[f"gopher_top_{n}gram"] = share(top, len(text))
            continue
        stretches = []
        for at in (at for at, gram in enumerate(grams) if gram in grams[:at]):
            if stretches and at < stretches[-1][1]:
                stretches[-1][1] = at + n
            else:
                stretches.append([at, at + n])
        covered = sum(size(words[a : b - (b - a) % n]) for a, b in stretches)
        signals[f"gopher_repeated_{n}grams"] = share(covered, len(text))
    return signals


def sentences(line):
    kinds = ""
    for word in words_of(line):
        if classes(word) in (".", "!", "?"):
            kinds += "."
        elif not is_mark(word):
            kinds += "w"
    return 1 + kinds.count(".w")


def c4(text):
    def mentions(line, pattern):
        return bool(re.search(pattern, classes(line).lower()))

    lines, prose = [stripped(line) for line in text.split("\n")], []
    for line in lines:
        runs = re.findall(RUN, classes(line))
        line = re.sub(r"\[([0-9]*|edit|citation needed)\]", "", line)
        fit = len(runs) >= 3 and max(map(len, runs)) <= 1000
        if fit and mentions(line, "[.?!\"']$") and not line.endswith("..."):
            prose.append(line)
    no_script = [line for line in prose if not mentions(line, "javascript")]
    kept = [line for line in no_script if not mentions(line, POLICY)]
    return {
        "c4_sentences": sum(map(sentences, kept)),
        "c4_lorem_ipsum_lines": sum(mentions(line, "lorem ipsum") for line in prose),
        "c4_curly_bracket_lines": sum("{" in line for line in no_script),
        "c4_kept_characters": share(size(kept), size(lines)),
    }


def fineweb(text, words):
    lines = text.split("\n")
    filled = [line for line in lines if stripped(line)]
    punctuated = sum(classes(line[-1]) in ".!?" for line in filled)
    return {
        "fineweb_punctuated_lines": share(punctuated, len(filled)),
        "fineweb_short_lines": share(sum(len(line) <= 30 for line in filled), len(filled)),
        "fineweb_repeated_line_characters": share(size(repeats(filled)), size(lines)),
        "fineweb_line_breaks": share(text.count("\n"), len(words)),
    }


def slow_signals(text):
    text = text.replace("\r\n", "\n")
    words = words_of(text)
    return gopher(text, words) | repetition(text, words) | c4(text) | fineweb(text, words)
