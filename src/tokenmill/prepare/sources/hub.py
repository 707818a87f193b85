"""Hub datasets: pinned to a commit, with `datasets` resolving configs and splits to files."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar
from urllib.parse import unquote

from tokenmill.errors import TokenmillError, require
from tokenmill.option_names import option
from tokenmill.patching import replaced
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import split_word
from tokenmill.storage import remote
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.retries import is_transient

T = TypeVar("T")

_PATCHING = threading.Lock()
_PREFIX = "hf://datasets/"
_URL = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?/?(?P<path>.*)"
)


def is_dataset(location: str) -> bool:
    return location.startswith(_PREFIX)


def is_whole_dataset(location: str) -> bool:
    return is_dataset(location) and not _parse(location)["path"]


def _parse(url: str) -> re.Match[str]:
    if match := _URL.fullmatch(url):
        return match
    raise TokenmillError(f"{url} names no dataset. Write hf://datasets/OWNER/NAME.")


def pin(locations: list[str], options: ReadOptions) -> tuple[list[str], str | None]:
    """The locations with a commit in each Hub URL, and that commit if there is just one."""
    revision = options.revision
    commits: dict[tuple[str, str | None], str] = {}

    def pinned(url: str) -> str:
        match = _parse(url)
        own = match["revision"] and unquote(match["revision"])
        if own and revision and own != revision:
            raise TokenmillError(
                f"{option('revision', text=repr(revision))} disagrees with the URL, {url}. Leave "
                "one out."
            )
        key = (match["repo"], own or revision)
        if key not in commits:
            commits[key] = _commit(*key, options.storage_options)
        return f"{_PREFIX}{match['repo']}@{commits[key]}/{match['path']}".rstrip("/")

    locations = [pinned(url) if is_dataset(url) else url for url in locations]
    return locations, next(iter(commits.values())) if len(commits) == 1 else None


def _commit(repo: str, revision: str | None, storage_options: StorageOptions) -> str:
    from huggingface_hub import HfApi, errors

    given = remote.options_for(_PREFIX, storage_options)
    api = HfApi(endpoint=given.get("endpoint"), token=given.get("token"))

    def ask() -> str:
        try:
            info = api.dataset_info(repo, revision=revision, expand=["sha", "gated"], timeout=60)
            if info.gated:
                api.auth_check(repo, repo_type="dataset")
        except errors.GatedRepoError:
            raise TokenmillError(
                f"The dataset {repo} is gated. Accept its terms on its Hub page, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise TokenmillError(
                f"The dataset {repo} has no revision {revision!r}. Pass a branch, a tag or a "
                f"commit as {option('revision')}."
            ) from None
        except errors.RepositoryNotFoundError:
            raise TokenmillError(
                f"The Hub has no dataset {repo}. Check the name; if it is private, "
                "run `hf auth login` or set HF_TOKEN."
            ) from None
        return str(info.sha)

    return remote.attempt(ask, "reach", _PREFIX + repo, storage_options)


def dataset_files(location: str, options: ReadOptions) -> list[SourceFile]:
    """The files of every split of a config; none if `datasets` does not know their format."""
    if is_dataset(location) and not is_whole_dataset(location):
        raise TokenmillError(
            f"{option('config')} chooses the files itself. End the URL at the dataset's name."
        )
    config, split = options.config, options.split
    dataset = _Repository(location, options.storage_options)
    configs = dataset.ask(dataset.library.get_dataset_config_names) or []
    if not configs:
        if config in (None, "default"):
            return []
        configs = ["default"]
    chosen = config or dataset.ask(dataset.library.get_dataset_default_config_name)
    by_split = dataset.data_files(chosen) if chosen and chosen in configs else {}
    confused = split in configs and split not in by_split
    if chosen not in configs or confused:
        splits = list(by_split) or dataset.split_names(configs)
        if config and config not in configs and (config in splits or split_word(config) == config):
            problem = (
                f"{config!r} is a split of {dataset.name}, not a config: pass "
                f"{option('split', config)}"
            )
        elif config and config not in configs:
            problem = f"{dataset.name} has no config {config!r}"
        elif confused:
            problem = (
                f"{split!r} is a config of {dataset.name}, not a split: pass "
                f"{option('config', split)}"
            )
        else:
            problem = f"{dataset.name} has several configs. Choose one with {option('config')}"
        more = f" and {len(configs) - 50} more" if len(configs) > 50 else ""
        listed = f" Splits: {', '.join(splits)}." if splits else ""
        raise TokenmillError(f"{problem}. Configs: {', '.join(configs[:50])}{more}.{listed}")
    if split in by_split:
        by_split = {split: by_split[split]}
    files = [dataset.file(url, name) for name, urls in by_split.items() for url in set(urls)]
    files.sort(key=lambda file: (file.name, file.split))
    for one, other in pairwise(files):
        if one.name == other.name:
            raise TokenmillError(
                f"{one.name} of {dataset.name} is in two splits, {one.split} and {other.split}. "
                f"Choose one with {option('split')}: {', '.join(by_split)}."
            )
    return files


@contextmanager
def _failed_listings_raised() -> Iterator[None]:
    """Raise any transient error that the Hub's file system meets, even if the block passes over it.

    fsspec's `glob` and `exists` take a folder that could not be listed for an empty one, so
    `datasets` would leave its files out. Older clients also remember half a listing as whole.
    """
    from huggingface_hub import HfFileSystem

    failures: list[Exception] = []

    def watched(method: Callable[..., T]) -> Callable[..., T]:
        def call(fs: HfFileSystem, *arguments: Any, **options: Any) -> T:
            try:
                return method(fs, *arguments, **options)
            except Exception as error:
                if is_transient(error):
                    failures.append(error)
                    fs.invalidate_cache()
                raise

        return call

    with _PATCHING, ExitStack() as stack:
        for name in ("find", "info", "ls"):
            stack.enter_context(replaced(HfFileSystem, name, watched(getattr(HfFileSystem, name))))
        try:
            yield
        finally:
            if failures:
                raise failures[0]


class _Repository:
    """A repository on the Hub or a copy on disk, as `datasets` sees it."""

    def __init__(self, location: str, storage_options: StorageOptions) -> None:
        self.library = require("datasets", extra="datasets", purpose="Reading a Hub dataset")
        self._storage_options = storage_options
        self._arguments: dict[str, Any] = {}
        if is_dataset(location):
            match = _parse(location)
            self._root, self.name = location, _PREFIX + match["repo"]
            # Only later releases take the URL, which a local folder cannot be mistaken for.
            self._path = self.name if os.path.exists(match["repo"]) else match["repo"]
            given, hub = remote.options_for(location, storage_options), self.library.config
            if (given.get("endpoint") or hub.HF_ENDPOINT) != hub.HF_ENDPOINT:
                raise TokenmillError(
                    "`datasets` cannot take an endpoint from storage_options. Set HF_ENDPOINT."
                )
            self._arguments = {"revision": match["revision"], "token": given.get("token")}
        else:
            self._root = self._path = self.name = os.path.realpath(location)

    def ask(self, question: Callable[..., T]) -> T | None:
        def attempt() -> T | None:
            try:
                with _failed_listings_raised():
                    return question(self._path, **self._arguments)
            except self.library.exceptions.DataFilesNotFoundError:
                return None

        return remote.attempt(attempt, "list", self.name, self._storage_options)

    def data_files(self, config: str) -> dict[str, list[str]]:
        def resolve(name: str, **arguments: Any) -> dict[str, list[str]]:
            builder = self.library.load_dataset_builder(name, config, **arguments)
            if not builder.config.data_files:  # `datasets` fell back on a copy of its own
                raise ConnectionError("the list of files did not arrive")
            return {str(split): urls for split, urls in builder.config.data_files.items()}

        return self.ask(resolve) or {}

    def split_names(self, configs: list[str]) -> list[str]:
        """The splits of the first few configs: listing hundreds would take minutes."""
        return list(dict.fromkeys(split for name in configs[:3] for split in self.data_files(name)))

    def file(self, url: str, split: str) -> SourceFile:
        name = url.removeprefix(self._root + "/")
        if not url.startswith(self._root + "/") or ".." in name.split("/"):
            raise TokenmillError(
                f"The card of {self.name} names {remote.display(url)}, which is outside the "
                "dataset. To read that file, name it as a source."
            )
        if is_dataset(url):
            info = remote.describe(url, self._storage_options)
            file = SourceFile.at_url(name, url, info, self._storage_options)
        else:
            file = SourceFile.on_disk(url, url, os.stat(url))
        return replace(file, name=name, split=split)
