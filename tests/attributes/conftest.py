import pytest

from tokenmill.cache.attributes import writer
from tokenmill.prepare.annotate import shared_pass


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(writer, "_FILE_DOCUMENTS", 7)
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 300)
