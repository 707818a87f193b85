"""Files at fsspec URLs: retried, and shown in messages without their credentials."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import unquote

from tokenmill.errors import TokenmillError, require
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.retries import http_status, is_transient, retrying

T = TypeVar("T")

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
# A secret key may hold a slash, but so does what follows a port.
_USER = re.compile(r"(?<=://)([^/\s]*|[^/\s:\[]+:(?!\d*/)[^\s@]*)@")
_QUERY = re.compile(r"(https?://[^\s?#]*)[?#]\S*")
# A file of a Hub dataset at a commit, which can never change.
PINNED_HUB_FILE = re.compile(
    r"hf://datasets/(?P<repo_id>[^/@]+/[^/@]+)@(?P<revision>[0-9a-f]{40})/(?P<filename>.+)"
)
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
}
# What identifies a version of a file, best first, under each file system's name for it.
_VERSION_KEYS = ("blob_id", "ETag", "generation", "etag", "Last-Modified", "mtime", "created")
_STALL_SECONDS = 60
_GCS_GRPC = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"  # gcsfs's own switch, obeyed if the user sets it


def _forget_fsspec_loop() -> None:
    """In a forked child, drop fsspec's event loop, whose thread is gone.

    fsspec does so itself from 2025.3.2 on. Earlier releases would wait on that loop forever.
    """
    module = sys.modules.get("fsspec.asyn")
    if module and not hasattr(module, "reset_after_fork"):
        module.reset_lock()


os.register_at_fork(after_in_child=_forget_fsspec_loop)


def is_url(location: object) -> bool:
    return isinstance(location, str) and _URL.match(location) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def display(text: str) -> str:
    """A URL, or a text with URLs in it, without user names, passwords and signed queries."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def scrub(text: str, url: str, storage_options: StorageOptions) -> str:
    """Another library's message, without anything from the options or the URL's secrets."""
    user = _USER.search(url)
    query = url.partition("?")[2] if is_web(url) else ""
    secrets = [*_strings(storage_options), *(user[0][:-1].split(":") if user else ()), query]
    text = display(text)
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # "Bearer TOKEN"
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def options_for(url: str, storage_options: StorageOptions) -> dict[str, Any]:
    """The options meant for one URL. They are given flat, or by protocol: `{"s3": {...}}`."""
    from fsspec.registry import available_protocols

    if not isinstance(storage_options, Mapping | None):  # its value may hold a key, so is not shown
        kind = type(storage_options).__name__
        raise TokenmillError(f"storage_options must be a dict of fsspec's options, not a {kind}.")
    options, protocol = dict(storage_options or {}), url.partition("://")[0]
    nested = {key for key, value in options.items() if isinstance(value, Mapping)}
    if "::" not in protocol and options.keys() <= nested.intersection(available_protocols()):
        by_package = {_PACKAGES.get(key, key): value for key, value in options.items()}
        return dict(by_package.get(_PACKAGES.get(protocol, protocol), {}))
    # The Hub, S3 and GCS each take a `token`, and none may be sent another's.
    token = options.get("token")
    if (protocol == "hf") != (isinstance(token, bool) or str(token).startswith("hf_")):
        options.pop("token", None)
    return options


def attempt(action: Callable[[], T], verb: str, url: str, storage_options: StorageOptions) -> T:
    """Run an action with retries. A failure becomes "Cannot VERB URL: ...", free of credentials."""
    try:
        return retrying(action)
    except TokenmillError:
        raise
    except Exception as error:
        problem = _explain(error, url, storage_options)
    # Raised out here so that the original, which may hold a signed URL, is not even its context.
    raise TokenmillError(f"Cannot {verb} {display(url)}: {problem}.")


def _explain(error: Exception, url: str, storage_options: StorageOptions) -> str:
    status = http_status(error)
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    detail = f"{type(cause).__name__}: {scrub(str(cause), url, storage_options)[:300].strip()}"
    detail = f"HTTP {status}" if status else detail
    if is_transient(error):
        return f"it still failed after several attempts ({detail}). Run again when it is reachable"
    if status in (401, 403) or isinstance(error, PermissionError) or "Credentials" in detail:
        return f"access was refused ({detail}). Check your credentials or storage_options"
    if status == 404 or (isinstance(cause, FileNotFoundError) and not status):
        return "it does not exist. Check the URL"
    if isinstance(cause, TypeError) and storage_options and "keyword" in detail:
        return f'{detail}. Check storage_options, or give them by protocol: {{"s3": {{...}}}}'
    return detail.rstrip(".")


def filesystem(url: str, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path on it. fsspec keeps one for each process."""
    import fsspec

    protocol = url.partition("://")[0]
    options = options_for(url, storage_options)
    if protocol in _PACKAGES:
        package, extra = _PACKAGES[protocol]
        module = require(package, extra=extra, purpose=f"A {protocol}:// URL")
        if is_web(url):
            # aiohttp would cut off any request at five minutes, and ignore proxy settings.
            stall = module.ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
            client = {"timeout": stall, "trust_env": True}
            options["client_kwargs"] = client | options.get("client_kwargs", {})
            # Ranges count stored bytes, and a signed URL must be sent exactly as it is.
            options["headers"] = {"Accept-Encoding": "identity"} | options.get("headers", {})
            options.setdefault("encoded", "%" in url)
            return attempt(
                lambda: fsspec.filesystem(protocol, **options), "open", url, options
            ), url
        if package == "gcsfs" and _GCS_GRPC not in os.environ:
            # gcsfs's default class asks about each bucket over gRPC, which then aborts any forked
            # child that reads. Its base class speaks only HTTP.
            plain = module.core.GCSFileSystem
            options = plain._get_kwargs_from_urls(url) | options  # as `url_to_fs` does
            fs = attempt(lambda: plain(**options), "open", url, options)
            return fs, fs._strip_protocol(url)
    fs, path = attempt(lambda: fsspec.url_to_fs(url, **options), "open", url, options)
    return fs, path


def describe(url: str, storage_options: StorageOptions = None) -> dict[str, Any]:
    """fsspec's `info` of a file, perhaps from a listing that it remembers."""
    fs, path = filesystem(url, storage_options)
    return attempt(lambda: dict(fs.info(path)), "read", url, storage_options)


def stamp_of(info: Mapping[str, Any]) -> str | None:
    """A file's size and version, such as its ETag, or None if its file system gives no version."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    if isinstance(version, datetime):  # the same file system's listing may give a number
        version = version.timestamp()
    return f"{info['size']}:{version}" if version else None


def current_stamp(url: str, storage_options: StorageOptions = None) -> str | None:
    fs, path = filesystem(url, storage_options)
    fs.invalidate_cache(path)
    return stamp_of(describe(url, storage_options))
