"""The rows that the packing page draws are the real ones."""

import re
from pathlib import Path

from support.rows import CLS, SEP, joined, stored, traced, whole_run

from tokenmill import Concat, MaskedLM, SentencePairs, Windows


def test_the_pictures_in_the_docs_are_true(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "packing.md").read_text()
    ids = {"[": CLS, "]": SEP, ".": 0} | {letter: ord(letter) for letter in "abcd$"}
    packings = {
        "Windows(stride=6)": Windows(stride=6),
        "Concat(drop_cls=True)": Concat(drop_cls=True),
        "SentencePairs()": SentencePairs(),
    }
    pictures = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert len(pictures) == 2
    for picture in pictures:
        first, _, heading, *lines = picture.splitlines()
        documents = [[ids[letter] for letter in word] for word in first.split()[1:]]
        ends = [[5], [3, 5, 8, 11], [3], [4]] if "[" in first else None
        cache = stored(tmp_path, documents, encoder="[" in first, line_ends=ends)
        for name in re.finditer(r"\S+", heading):
            drawn = [row for line in lines if (row := line[name.start() :][:8].strip())]
            kept = MaskedLM(mask_share=0, random_share=0) if "Pairs" in name[0] else None
            loader = whole_run(cache, 8, packing=packings.get(name[0], name[0]), objective=kept)
            rows = joined(loader)["input_ids"][: len(traced(loader))].tolist()
            assert rows == [[ids[letter] for letter in row] for row in drawn], name[0]
