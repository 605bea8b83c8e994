"""Names in ORT's graphs, which are bytes, as text."""

import re

_NOT_TEXT = re.compile("[\udc80-\udcff\ufffd]")
_ESCAPED_BYTE = re.compile("\ufffd([0-9a-f]{2})".encode())


def as_text(name: bytes) -> str:
    """ORT takes any bytes for a name, and protobuf only UTF-8. `as_bytes` undoes this."""
    text = name.decode(errors="surrogateescape")
    if text.isascii():
        return text
    return _NOT_TEXT.sub(
        lambda found: "".join(
            f"\ufffd{byte:02x}" for byte in found[0].encode(errors="surrogateescape")
        ),
        text,
    )


def as_bytes(text: str) -> bytes:
    return _ESCAPED_BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), text.encode())
