"""The `pii` step, which replaces email addresses and public IPv4 addresses as FineWeb does."""

import ipaddress
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.steps import CHANGED, Edited

# FineWeb's stand-ins, which are used in turn.
_EMAILS = "email@example.com", "firstname.lastname@example.org"
_IPS = (
    *("22.214.171.124", "126.96.36.199", "188.8.131.52"),
    *("184.108.40.206", "220.127.116.11", "18.104.22.168"),
)

_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]"  # what RFC 5322 allows between the dots of a mailbox
_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]{1,2})"
_IP = re.compile(rf"(?:{_OCTET}\.){{3}}{_OCTET}")
_AT_HOST = re.compile(rf"@(?:(?:{_LABEL}\.)+{_LABEL}|\[{_IP.pattern}\])")
_MAILBOX = re.compile(rf"{_ATOM}+(?:\.{_ATOM}+)*")  # it reads the same backwards
_MAILBOX_START = re.compile(rf"\b{_ATOM}")
# A pattern that starts with a literal is found many times faster than `_IP`.
_IP_TAIL = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9][0-9.]*")


@dataclass(frozen=True)
class AddressReplacer:
    """Replaces a text's addresses. Each text starts again with the first stand-in."""

    identity: str = "pii"
    emails: Sequence[str] = _EMAILS
    ips: Sequence[str] = _IPS

    @classmethod
    def of(cls, argument: str) -> "AddressReplacer":
        """Parse `EMAIL,IP`, the user's own stand-ins, or nothing."""
        if not argument:
            return cls()
        if argument.count(",") != 1:
            raise TokenmillError("Write pii, or name both stand-ins, as in pii:<EMAIL>,<IP>.")
        email, ip = map(str.strip, argument.split(","))
        return cls(f"pii:{email},{ip}", [email], [ip])

    def __call__(self, text: str) -> Edited:
        counts = []
        kinds = ("email addresses", _emails, self.emails), ("IP addresses", _public_ips, self.ips)
        for what, find, stand_ins in kinds:
            if found := list(find(text)):
                text = _replaced(text, found, stand_ins)
                counts.append((self.identity, what, len(found)))
        if counts:
            counts.append((self.identity, CHANGED, 1))
        return Edited(text, counts)


def _emails(text: str) -> Iterator[tuple[int, int]]:
    """Where each address starts and ends. Looking back from each `@` takes linear time."""
    floor = 0  # no address starts before this
    for host in _AT_HOST.finditer(text):
        at = host.start()
        mailbox = _MAILBOX.match(text[floor:at][::-1])
        if start := mailbox and _MAILBOX_START.search(text, at - mailbox.end(), at):
            yield start.start(), host.end()
            floor = host.end()
        else:
            floor = at + 1


def _public_ips(text: str) -> Iterator[tuple[int, int]]:
    for tail in _IP_TAIL.finditer(text):
        for match in _IP.finditer(text, max(tail.start() - 3, 0), tail.end()):
            if _is_public(match[0]):
                yield match.span()


def _is_public(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_global
    except ValueError:  # a leading zero
        return False


def _replaced(text: str, places: Sequence[tuple[int, int]], stand_ins: Sequence[str]) -> str:
    pieces, kept_from = list[str](), 0
    for (start, end), stand_in in zip(places, cycle(stand_ins)):
        pieces += text[kept_from:start], stand_in
        kept_from = end
    return "".join([*pieces, text[kept_from:]])
