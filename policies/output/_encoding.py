"""Between bytes and text, without loss."""


def decode(data: bytes) -> str:
    """Decode so that `encode` gives the same bytes back. The result is not yet safe to show."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
