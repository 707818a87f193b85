import pytest
from support.caches import write_jsonl

import tokenmill


@pytest.fixture
def build(tmp_path):
    def run(records, clean, **options):
        source = write_jsonl(tmp_path / "data.jsonl", records)
        options = {"tokenizer": "bytes", "workers": 1, "overwrite": True} | options
        return tokenmill.build(source, tmp_path / "cache", clean=clean, **options)

    return run
