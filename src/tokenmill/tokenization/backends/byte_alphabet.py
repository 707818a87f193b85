"""The printable characters with which byte-level vocabularies write bytes."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]

CHARACTERS = [chr(256 + _OTHERS.index(b)) if b in _OTHERS else chr(b) for b in range(256)]

_BYTES = {character: byte for byte, character in enumerate(CHARACTERS)}
_CHARACTERS = dict(enumerate(CHARACTERS))


def from_bytes(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTERS)


def to_bytes(token: str) -> bytes:
    """A token's bytes. Added tokens may hold other characters, which stand for themselves."""
    if all(character in _BYTES for character in token):
        return bytes(_BYTES[character] for character in token)
    return token.encode()
