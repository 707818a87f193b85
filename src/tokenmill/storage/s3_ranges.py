"""Reading many small ranges from S3, for a fraction of the processor time that s3fs takes.

Most of that time goes into building each request and parsing its answer. So s3fs makes the first
request, and later ones copy it with another key and range. They are signed and sent by the same
client, so the endpoint, credentials, proxies, certificates and time-outs are always s3fs's own.
Whatever fails is left to s3fs, which retries it or says what is wrong.
"""

import asyncio
import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import quote

from botocore.awsrequest import AWSRequest
from fsspec.asyn import get_loop, sync

_SIGNATURE_SECONDS = 10  # for which an object's is used again. S3 allows 15 minutes
_PER_REQUEST_HEADERS = {"range", "amz-sdk-invocation-id", "amz-sdk-request"}
_REFUSALS = {301, 302, 307, 400, 401, 403}


class _Template(NamedTuple):
    """A request that succeeded, before it was signed and without its object's name."""

    prefix: str  # of the URL
    headers: dict[str, Any]
    context: dict[str, Any]  # has the region and the kind of signature
    signer: Any
    http_session: Any


class S3Ranges:
    """Reads ranges of the objects below one root. All its state is used on fsspec's event loop."""

    def __init__(self, fs: Any, root: str) -> None:
        self._fs, self._root = fs, root
        self._template: _Template | None = None
        # A user's own session may have hooks, which must see every request.
        self._may_learn = "session" not in fs.storage_options and fs.loop is get_loop()
        self._signed: dict[str, Any] = {}
        self._signed_at = 0.0

    def read(self, path: str, start: int, end: int) -> bytes:
        """As s3fs's `cat_file`."""
        data: bytes = sync(self._fs.loop, self._read, path, start, end)
        return data

    def read_whole(self, path: str) -> bytes:
        """An object in one request. s3fs's `cat_file` would first ask for its size."""
        fs, (bucket, key, _) = self._fs, self._fs.split_path(path)

        async def get() -> Any:
            response = await fs._call_s3("get_object", Bucket=bucket, Key=key, **fs.req_kw)
            with closing(response["Body"]) as body:
                return await body.read()

        data: bytes = sync(fs.loop, get)
        return data

    async def try_read(self, name: str, start: int, end: int) -> bytes | None:
        """A range from one copied request, or None if only `read` can get it."""
        if not self._template:
            return None
        status, data = await self._send(self._template, name, start, end)
        return data if status == 206 else None

    async def _read(self, path: str, start: int, end: int) -> Any:
        name, status = path[len(self._root) + 1 :], None
        if self._may_learn:
            return await self._read_and_learn(path, name, start, end)
        if self._template:
            status, data = await self._send(self._template, name, start, end)
            if status in (200, 206):
                return data
        data = await self._fs._cat_file(path, start=start, end=end)
        if status in _REFUSALS:  # this store takes only s3fs's own requests
            self._template = None
        return data

    async def _read_and_learn(self, path: str, name: str, start: int, end: int) -> Any:
        """Read through s3fs, and keep its last request, which follows any redirect."""
        task, seen = asyncio.current_task(), []

        def note(request: Any, request_signer: Any, **_: Any) -> None:
            if asyncio.current_task() is task:
                headers = request.headers.items()
                kept = {key: v for key, v in headers if key.lower() not in _PER_REQUEST_HEADERS}
                seen.append((request, kept, request_signer))

        await self._fs.set_session()
        client = await self._fs.get_s3(self._fs.split_path(path)[0])
        client.meta.events.register("before-sign.s3.GetObject", note)
        try:
            data = await self._fs._cat_file(path, start=start, end=end)
        finally:
            client.meta.events.unregister("before-sign.s3.GetObject", note)
        self._may_learn = False
        for request, headers, signer in seen[-1:]:
            # The older kind of signature covers a path that is not the URL's.
            older = request.headers.get("Authorization", "").startswith("AWS ")
            if request.url.endswith(f"/{quote(name)}") and not older:
                prefix, session = (
                    request.url.removesuffix(quote(name)),
                    client._endpoint.http_session,
                )
                self._template = _Template(prefix, headers, request.context, signer, session)
        return data

    async def _send(
        self, template: _Template, name: str, start: int, end: int
    ) -> tuple[int | None, bytes]:
        """The answer's status and body. The status is None if there was no whole answer."""
        try:
            request = copy.copy(await self._sign(template, name))
            request.headers = {**request.headers, "Range": f"bytes={start}-{end - 1}"}
            response = await template.http_session.send(request)
            return response.status_code, await response.content
        except Exception:
            return None, b""

    async def _sign(self, template: _Template, name: str) -> Any:
        """A request for a whole object. A range may be added to it without a new signature."""
        if abs(time.time() - self._signed_at) > _SIGNATURE_SECONDS:
            self._signed, self._signed_at = {}, time.time()
        if name not in (signed := self._signed):
            request = AWSRequest("GET", template.prefix + quote(name), template.headers)
            request.context = dict(template.context)
            await template.signer.sign("GetObject", request)
            signed[name] = request.prepare()
        return signed[name]


def try_all(
    ranges: Sequence[tuple[int, S3Ranges, str, int, int]],
    take: Callable[[int, bytes], None],
    at_once: int,
) -> None:
    """Try each numbered range at most once. `take` gets those that arrive, on the event loop."""
    waiting = deque(ranges)

    async def work() -> None:
        while waiting:
            number, reader, name, start, end = waiting.popleft()
            if not (data := await reader.try_read(name, start, end)):
                return  # so a store that is struggling gets fewer and fewer requests at once
            take(number, data)

    async def work_together() -> None:
        await asyncio.gather(*(work() for _ in range(min(at_once, len(ranges)))))

    try:
        sync(get_loop(), work_together)
    finally:
        waiting.clear()  # so that Ctrl-C ends the work
