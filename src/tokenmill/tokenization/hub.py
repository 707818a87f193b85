"""Fetching a tokenizer's or a model's files from the Hugging Face Hub."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.storage.home import home
from tokenmill.storage.retries import http_status, is_transient, retrying

# Importing the Hub's client and asking it takes longer than a small build, so the answer is
# remembered, briefly enough that a repository's update is not missed for long.
_REMEMBERED_SECONDS = 600


def hub_folder(name: str, *, one_of: Sequence[str], optional: Sequence[str], advice: str) -> Path:
    """The local folder of `OWNER/NAME[@REVISION]`, holding these files from one commit.

    `advice` ends the error for a repository that has no file of `one_of`.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith("HF_"))
    key = xxhash.xxh3_128_hexdigest(repr((name, one_of, optional, settings)).encode())
    memo = home() / "hub" / key
    with contextlib.suppress(OSError):
        if 0 <= time.time() - memo.stat().st_mtime < _REMEMBERED_SECONDS:
            paths = [Path(line) for line in memo.read_text().splitlines()]
            if paths and all(path.is_file() for path in paths):
                return paths[0].parent
    paths = _download(name, one_of, optional, advice)
    with contextlib.suppress(OSError):  # the memo is only a saving
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text("\n".join(map(str, paths)))
    return paths[0].parent


def _download(name: str, one_of: Sequence[str], optional: Sequence[str], advice: str) -> list[Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = name.partition("@")

    def fetch(file: str, revision: str | None) -> Path | None:
        def once() -> Path | None:
            try:
                return Path(hf_hub_download(repository, file, revision=revision))
            except (EntryNotFoundError, OSError, ValueError) as error:
                # An outage must not pass for a missing file, or another would name the end token.
                if http_status(error) and is_transient(error):
                    raise
                if isinstance(error, EntryNotFoundError):
                    return None
                raise TokenmillError(
                    f"It is not a file or folder here, and the Hub refused it: {error}\n"
                    "Check the name. For a gated or private repository, run `hf auth login`."
                ) from None

        try:
            return retrying(once)
        except (EntryNotFoundError, OSError, ValueError) as error:
            status = http_status(error)
            raise TokenmillError(f"The Hub answered {status} for {file}. Try again.") from None

    for file in one_of:
        if main := fetch(file, revision or None):
            commit = main.parent.name
            return [main, *filter(None, (fetch(other, commit) for other in optional))]
    raise TokenmillError(
        f"It is not a file or folder here, and the Hub gave none of {', '.join(one_of)} for it. "
        f"Check the name and the connection. {advice}"
    )
