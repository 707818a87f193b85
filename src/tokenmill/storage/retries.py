"""Bounded retries of transient errors."""

import errno
import random
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from tokenmill.errors import warn

T = TypeVar("T")

# Seconds to wait before each further attempt, at most: about a minute in all.
PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
_LONGEST_PAUSE = 360.0  # whatever a server asks for. The Hub's windows last five minutes
_LONGEST_QUIET_PAUSE = 30.0
# The seconds until a quota with no requests remaining is renewed, as in `"api";r=0;t=120`.
_SPENT_QUOTA = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)")

_TRANSIENT_ERRNOS = {errno.EAGAIN, errno.EBUSY, errno.ENETUNREACH, errno.EHOSTUNREACH}
# Each HTTP client has its own classes. They are known by name, so that none is imported here.
_TRANSIENT_CLASSES = {
    "ConnectionError",  # Python's, requests' and botocore's
    "TimeoutError",
    "IncompleteRead",
    "ShortBody",
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "TimeoutException",  # httpx
    "NetworkError",
    "RemoteProtocolError",
    "HTTPClientError",  # botocore
    "IncompleteReadError",
    "Timeout",  # requests
    "ChunkedEncodingError",
}
_PERMANENT_CLASSES = {"SSLCertVerificationError", "CertificateError", "OfflineModeIsEnabled"}
_jitter = random.SystemRandom()


class ShortBody(OSError):
    """A response that holds fewer bytes than were asked for."""


def retrying(action: Callable[[], T]) -> T:
    """Call `action` until it works, fails with a permanent error, or runs out of attempts."""
    import tenacity

    def pause(state: tenacity.RetryCallState) -> float:
        # tenacity's own jitter would draw from the global generator, which a training run owns.
        longest = PAUSES[min(state.attempt_number, len(PAUSES)) - 1]
        asked = _retry_after(state.outcome.exception() if state.outcome else None)
        if (asked := min(asked, _LONGEST_PAUSE)) > _LONGEST_QUIET_PAUSE:
            warn(f"The server limits requests. Waiting {asked:.0f} seconds, as it asks.")
        return asked + longest * _jitter.uniform(0.5, 1)

    stop, retry = tenacity.stop_after_attempt(len(PAUSES) + 1), tenacity.retry_if_exception
    return tenacity.Retrying(stop=stop, wait=pause, retry=retry(is_transient), reraise=True)(action)


def is_transient(error: BaseException) -> bool:
    """Whether it is a time-out, a 5xx but 501, a 429, a dropped connection or a short body."""
    if status := http_status(error):
        return (status >= 500 and status != 501) or status in (408, 429)
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if names & _PERMANENT_CLASSES:
        return False
    numbers = {cause.errno for cause in _causes(error) if isinstance(cause, OSError)}
    return bool(names & _TRANSIENT_CLASSES or numbers & _TRANSIENT_ERRNOS)


def http_status(error: BaseException) -> int | None:
    """The failing status behind an error of aiohttp, httpx, requests, botocore or gcsfs."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None)
        for number in (status, vars(cause).get("status"), vars(cause).get("code")):
            if isinstance(number, int) and 400 <= number < 600:
                return number
    return None


def _retry_after(error: BaseException | None) -> float:
    for cause in _causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        waits = [int(t) + 1 for t in _SPENT_QUOTA.findall(headers.get("RateLimit", ""))]
        if (seconds := str(headers.get("Retry-After"))).isdecimal():
            waits.append(int(seconds))
        if waits:
            return max(waits)
    return 0.0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """File systems wrap a client's error: fsspec's HTTP calls even a 503 `FileNotFoundError`."""
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__
