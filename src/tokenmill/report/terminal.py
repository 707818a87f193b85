"""Decoded batches and tables as a terminal shows them. Without colour, brackets stand for it."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from rich.cells import cell_len, chop_cells
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

from tokenmill.errors import counted
from tokenmill.report.passages import DecodedBatch, DecodedRow, Passage, TextSpan, TokenRole

# Each role's style, its spelling without colour, and its meaning.
_ROLES = {
    TokenRole.TEXT: ("none", "{}", ""),
    TokenRole.SPECIAL: ("bold magenta", "{}", ""),
    TokenRole.IGNORED: ("color(252) on color(240)", "⟨{}⟩", "not a target"),
    TokenRole.MASKED: ("color(16) on color(221)", "⟦{}⟧", "masked"),
    TokenRole.REPLACED: ("color(16) on color(217)", "⟦{}⟧", "replaced→by"),
    TokenRole.KEPT: ("color(16) on color(151)", "⟦={}⟧", "a target, left as it is"),
    TokenRole.FOUND: ("color(16) on color(221)", "⟦{}⟧", ""),
    TokenRole.GAP: ("dim italic", "{}", ""),
}
_DOCUMENT_COLOURS = ("cyan", "green", "yellow", "blue")
_BAR_CELLS = 40


class Terminal:
    def __init__(self, colour: bool | None = None) -> None:
        """By default there is colour only on a terminal, and NO_COLOR is obeyed."""
        console = Console()
        wanted = console.color_system is not None and not console.no_color
        self.has_colour = wanted if colour is None else colour
        self.width = max(console.width, 40) if console.is_terminal else None

    def paint(self, text: str, style: str) -> str:
        return _style(style).render(
            text, color_system=ColorSystem.EIGHT_BIT if self.has_colour else None
        )

    def batch(self, batch: DecodedBatch, seq_len: int, *, line_breaks: bool) -> Iterator[str]:
        shape = f"{counted(batch.size, 'row')} of {seq_len:,} tokens"
        used = {span.role for row in batch.rows for part in row.passages for span in part.spans}
        legend = [
            self._marked(TextSpan(_ROLES[m][2], m)) for m in _ROLES if m in used and _ROLES[m][2]
        ]
        yield "   ".join([self.paint(f"Step {batch.step}", "bold"), shape, *legend])
        for row in batch.rows:
            facts = f"{counted(row.targets, 'target')}, {row.padding:,} padding"
            title = self.paint(f"Row {row.number}".ljust(len(f"Row {batch.size - 1}")), "bold")
            yield ""
            yield f"{title}  {self._bar(row, seq_len)}{self.paint(facts, 'dim')}"
            for index, passage in enumerate(row.passages):
                yield from self.passage(passage, index, line_breaks=line_breaks)
            if row.padding:
                yield self.paint(f"░ {counted(row.padding, 'token')} of padding", "dim")
            for name, spans in row.arrays.items():
                yield self.paint(f"┌ {name}", "bold")
                yield from (f"│ {line}" for line in self._lines(spans, "↵"))

    def passage(self, passage: Passage, index: int, *, line_breaks: bool) -> Iterator[str]:
        """A passage's heading and text. A margin keeps the text from passing for a heading."""
        colour = _DOCUMENT_COLOURS[index % len(_DOCUMENT_COLOURS)]
        title = self.paint(f"┌ {passage.title}", f"bold {colour}")
        yield f"{title}  {self.paint(passage.origin, colour)}  {self.paint(passage.extent, 'dim')}"
        margin = self.paint("│ ", colour)
        for line in self._lines(passage.spans, "↵\n" if line_breaks else "↵"):
            yield margin + line

    def table(self, rows: Sequence[Sequence[str]], *, strong: int | None = None) -> Iterator[str]:
        """The first row is the heading. The first column is aligned left, and the others right."""
        sizes = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        for index, (name, *numbers) in enumerate(rows):
            cells = [number.rjust(size) for number, size in zip(numbers, sizes[1:], strict=True)]
            line = "  ".join([name + " " * (sizes[0] - cell_len(name)), *cells]).rstrip()
            yield self.paint(line, {0: "dim", strong: "bold"}.get(index, "none"))

    def _bar(self, row: DecodedRow, seq_len: int) -> str:
        """A bar that pictures the row, with each passage in its colour."""
        if not self.has_colour:
            return ""
        parts, places, cells = [], 0, 0
        for index, passage in enumerate(row.passages):
            places += passage.width
            more = round(places * _BAR_CELLS / seq_len) - cells
            parts.append(self.paint("━" * more, _DOCUMENT_COLOURS[index % len(_DOCUMENT_COLOURS)]))
            cells += more
        return "".join(parts) + self.paint("·" * (_BAR_CELLS - cells), "dim") + "  "

    def _marked(self, span: TextSpan) -> str:
        return self.paint(self._bracketed(span), _ROLES[span.role][0])

    def _bracketed(self, span: TextSpan) -> str:
        return span.text if self.has_colour else _ROLES[span.role][1].format(span.text)

    def _lines(self, spans: list[TextSpan], line_end: str) -> Iterator[str]:
        """The spans as wrapped, painted lines. rich's wrapping takes seconds for a large batch."""
        texts = [self._bracketed(span).replace("\n", line_end) for span in spans]
        index = used = 0
        for line in self._wrapped("".join(texts)):
            painted, left = [], len(line)
            while left:
                part = texts[index][used : used + left]
                painted.append(self.paint(part.rstrip("\n"), _ROLES[spans[index].role][0]))
                left, used = left - len(part), used + len(part)
                if used == len(texts[index]):
                    index, used = index + 1, 0
            yield "".join(painted)

    def _wrapped(self, text: str) -> Iterator[str]:
        """Lines that join up to the text again."""
        if self.width is None:
            yield from text.splitlines(keepends=True)
            return
        room = self.width - 2
        for line in re.findall(rf".{{0,{room}}}(?:\n|\Z)|.{{1,{room - 1}}}[ ↵]|.{{{room}}}", text):
            if cell_len(line) > room:
                yield from chop_cells(line, room)
            elif line:
                yield line


@cache
def _style(name: str) -> Style:
    return Style.parse(name)
