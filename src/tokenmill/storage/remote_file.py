"""A file at an fsspec URL, for reading."""

from importlib import import_module
from typing import Any

from fsspec.spec import AbstractBufferedFile

from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import PINNED_HUB_FILE, attempt, filesystem
from tokenmill.storage.retries import ShortBody

_FIRST_READ, _LARGEST_READ = 2**16, 2**24


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's read-ahead file, over range requests that are retried and checked for length."""

    def __init__(self, url: str, size: int, storage_options: StorageOptions = None) -> None:
        self._url, self._options = url, storage_options
        super().__init__(*filesystem(url, storage_options), size=size, cache_type="readahead")
        self.expected_end = size  # read-ahead stops here, and starts small again past it

    def read(self, length: int = -1) -> bytes:
        # A fixed read-ahead is slow on a scan, or else fetches the columns that Parquet skips.
        held = self.cache
        ahead = 4 * len(held.cache) if held.start <= self.loc <= held.end else 0
        ahead = min(ahead, abs(self.expected_end - self.loc))
        held.blocksize = max(min(max(ahead, _FIRST_READ), _LARGEST_READ) - length, 0)
        return bytes(super().read(length))

    def seek(self, loc: int, whence: int = 0) -> int:
        try:
            return int(super().seek(loc, whence))
        except ValueError as error:  # `zipfile` probes for an OSError, as a local file gives
            raise OSError(error) from None

    def _fetch_range(self, start: int, end: int) -> bytes:
        def fetch() -> bytes:
            data = self._request(start, end)
            if len(data) == self.size:  # perhaps from a server that ignores ranges
                return data[start:]
            if len(data) < end - start:
                raise ShortBody(f"got {len(data)} of {end - start} bytes")
            if len(data) > end - start:
                raise OSError("it changed while it was being read")
            return data

        return attempt(fetch, "read", self._url, self._options)

    def _request(self, start: int, end: int) -> bytes:
        if pinned := PINNED_HUB_FILE.fullmatch(self._url):
            return _hub_range(self.fs, pinned.groupdict(), start, end)
        # The Hub's file system would read ahead on top of what is asked for.
        exact = {"cache_type": "none"} if self._url.startswith("hf://") else {}
        return bytes(self.fs.cat_file(self.path, start=start, end=end, **exact))


def _hub_range(fs: Any, file: dict[str, Any], start: int, end: int) -> bytes:
    """A range of a dataset's file, with no call to the Hub's API, whose quota is small.

    The Hub's file system would first list the file's whole folder, in each process.
    """
    from huggingface_hub import constants, get_session, hf_hub_url

    utils: Any = import_module("huggingface_hub.utils")  # public, but not marked so for mypy
    url = hf_hub_url(**file, repo_type="dataset", endpoint=fs.endpoint)
    headers = utils.build_hf_headers(token=fs.token) | {"Range": f"bytes={start}-{end - 1}"}
    response = get_session().get(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    utils.hf_raise_for_status(response)
    return bytes(response.content)
