"""Signing a guest's request to AWS again, with the real keys. No I/O."""

from collections.abc import Mapping

from policies.credentials.aws import AwsSts
from sandbox_core.network.http_heads import Head, Headers


def needs_body(head: Head) -> bool:
    """Whether the signature covers a body whose hash the request does not state."""
    raise NotImplementedError


def sign_again(
    credential: AwsSts, head: Head, headers: Headers, body: bytes | None, fields: Mapping[str, str]
) -> Headers:
    """`headers` are those that will go out, with `Host`. Raises DeniedError."""
    raise NotImplementedError
