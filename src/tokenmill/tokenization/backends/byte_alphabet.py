"""The printable characters with which byte-level vocabularies write bytes."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]

CHARACTERS = [chr(256 + _OTHERS.index(b)) if b in _OTHERS else chr(b) for b in range(256)]

# To Latin-1, in which any character outside the alphabet then fails.
_BYTES = dict.fromkeys(_OTHERS, 256) | {ord(c): byte for byte, c in enumerate(CHARACTERS)}
_CHARACTERS = dict(enumerate(CHARACTERS))


def from_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTERS)


def to_bytes(token: str) -> bytes:
    """A token's bytes. Added tokens may hold other characters, which stand for themselves."""
    try:
        return token.translate(_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()
