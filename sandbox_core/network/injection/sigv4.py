"""Signing a guest's request to AWS again, with the real keys. No I/O.

botocore's signer is not used. It takes a URL to be encoded as botocore would have encoded it,
chooses the signed headers itself, wants them as text, and logs the session token. Here the
request is any client's, in bytes, and only its signature may change.

https://docs.aws.amazon.com/IAM/latest/UserGuide/reference_sigv-create-signed-request.html
"""

import hashlib
import hmac
import posixpath
import re
import time
from collections.abc import Mapping
from urllib.parse import quote_from_bytes, unquote_to_bytes

from policies.network.route import DeniedError
from sandbox_core.network.messages import Headers, RequestHead, values, without

_ALGORITHM = b"AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    _ALGORITHM + rb" +Credential=\w+/\d{8}/(?P<region>[a-z0-9-]{1,64})"
    rb"/(?P<service>[A-Za-z0-9.-]{1,64})/aws4_request"
    rb" *, *SignedHeaders=(?P<names>[^\s,]+) *, *Signature=[0-9a-f]{64}"
)
_PAYLOAD_HEADER = b"x-amz-content-sha256"
_PAYLOAD = re.compile(rb"[0-9a-fA-F]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")
_OF_THE_GUEST = (b"authorization", b"x-amz-date", b"x-amz-security-token", b"x-amz-s3session-token")
_S3 = frozenset(b"s3 s3express s3-object-lambda s3-outposts".split())

# What hands out a credential that would outlive the job, from botocore's service models. AWS adds
# more each year, so the session policy is the real bound. A service is known by its name in the
# signature's scope: it takes no other, whichever of its many hosts is asked.
_MINTING_SERVICES = frozenset(
    b"account-access awsssooidc awsssoportal cognito-identity cognito-idp credentialbroker "
    b"eks-auth iam rolesanywhere signin sso sso-oauth".split()
)
_MINTING_OPERATIONS = {
    b"codeartifact": rb"authorization-token",
    b"ecr": rb"getauthorizationtoken",
    b"ecr-public": rb"getauthorizationtoken",
    b"lakeformation": rb"gettemporary\w+credentials|assumedecoratedrole",
    b"lightsail": rb"createbucketaccesskey",
    b"redshift": rb"getclustercredentials",
    b"redshift-serverless": rb"getcredentials",
    b"ssm": rb"getaccesstoken",
}
# They name their operation in the body.
_BY_FORM = (b"redshift", b"sts")
# Terraform and many scripts begin with this. Nothing may go with it, so that STS cannot find
# another action where we found none.
_WHO_AM_I = [(b"Action", b"GetCallerIdentity"), (b"Version", b"2011-06-15")]


def needs_body(head: RequestHead) -> bool:
    """Whether the signature covers a body whose hash the request does not state.

    Or else whether only the body shows that the request mints no credential.
    """
    try:
        service = _claim(head.headers)["service"].lower()
    except DeniedError:
        return False  # `sign_again` says why, which the body's size must not hide.
    states_hash = values(head.headers, _PAYLOAD_HEADER)
    return head.summary.has_body and (service in _BY_FORM or not states_hash)


def sign_again(
    head: RequestHead, headers: Headers, body: bytes | None, fields: Mapping[str, str]
) -> Headers:
    """`headers` are those that will go out, with `Host`. Raises DeniedError."""
    region, service, claimed = _claim(headers).group("region", "service", "names")
    path, _, query = head.target.partition(b"?")
    parameters = _parameters(query)
    if _mints(service.lower(), path, parameters, headers, body):
        raise DeniedError(
            "an AWS credential may not be used where it could be traded for another",
            "Use it directly, or ask the operator for a credential for that service.",
        )
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()).encode()
    headers = [
        *without(headers, _OF_THE_GUEST),
        (b"X-Amz-Date", now),
        (b"X-Amz-Security-Token", fields["session_token"].encode()),
    ]
    payload = _stated_payload(headers)
    if payload is None:
        assert body is not None or not head.summary.has_body
        payload = _digest(body or b"")
        if service in _S3:  # S3 insists on the header.
            headers.append((_PAYLOAD_HEADER, payload))
    signed = _signed_headers(headers, set(claimed.lower().split(b";")))
    names = b";".join(signed)
    request = (
        head.summary.method.encode(),
        _s3_path(path) if service in _S3 else _normal_path(path),
        b"&".join(b"=".join(pair) for pair in parameters),
        b"".join(b"%s:%s\n" % pair for pair in signed.items()),
        names,
        payload,
    )
    steps = (now[:8], region, service, b"aws4_request")
    scope, key = b"/".join(steps), b"AWS4" + fields["secret_access_key"].encode()
    for step in (*steps, b"\n".join((_ALGORITHM, now, scope, _digest(b"\n".join(request))))):
        key = hmac.digest(key, step, "sha256")
    parts = (_ALGORITHM, fields["access_key_id"].encode(), scope, names, key.hex().encode())
    authorization = b"%s Credential=%s/%s, SignedHeaders=%s, Signature=%s" % parts
    return [*headers, (b"Authorization", authorization)]


def _claim(headers: Headers) -> re.Match[bytes]:
    """What the guest's signature says of itself."""
    stated = values(headers, b"authorization")
    if any(value.startswith(b"AWS4-ECDSA-") for value in stated):
        raise DeniedError(
            "the proxy cannot sign with SigV4a", "Use one region's endpoint, with SigV4."
        )
    if len(stated) != 1 or not (found := _AUTHORIZATION.fullmatch(stated[0])):
        raise DeniedError(
            "an AWS credential needs one Authorization header, with a SigV4 signature",
            "Use an AWS SDK or CLI, or curl --aws-sigv4.",
        )
    return found


def _stated_payload(headers: Headers) -> bytes | None:
    stated = values(headers, _PAYLOAD_HEADER)
    if any(value.startswith(b"STREAMING-AWS4-") for value in stated):
        raise DeniedError(
            "the proxy cannot sign a body chunk by chunk",
            "Turn off the client's chunked signing, or use boto3 or the AWS CLI.",
        )
    if len(stated) > 1 or not all(map(_PAYLOAD.fullmatch, stated)):
        raise DeniedError(
            "x-amz-content-sha256 is malformed or repeated",
            "Send it once, with the body's SHA-256 in hex, or UNSIGNED-PAYLOAD.",
        )
    return stated[0] if stated else None


def _mints(
    service: bytes, path: bytes, parameters: Headers, headers: Headers, body: bytes | None
) -> bool:
    path = unquote_to_bytes(path).lower()
    if service in _S3:  # CreateSession, and GetDataAccess of Access Grants.
        return any(name.lower() == b"session" for name, _ in parameters) or (
            b"/v20180820/accessgrantsinstance/dataaccess" in _normal_path(path)
        )
    if service == b"sts":
        asked = sorted([*parameters, *_parameters(body or b"")])
        return path != b"/" or asked != _WHO_AM_I or bool(values(headers, b"x-amz-target"))
    if operations := _MINTING_OPERATIONS.get(service):
        form = unquote_to_bytes(body or b"") if service in _BY_FORM else b""
        actions = (value for name, value in parameters if name.lower() == b"action")
        places = (path, form, *actions, *values(headers, b"x-amz-target"))
        return re.search(operations, b" ".join(places).lower()) is not None
    return service in _MINTING_SERVICES


def _signed_headers(headers: Headers, claimed: set[bytes]) -> dict[bytes, bytes]:
    stated: dict[bytes, list[bytes]] = {}
    for written, value in headers:
        name = written.lower()
        if name in claimed or name == b"host" or name.startswith(b"x-amz-"):
            stated.setdefault(name, []).append(b" ".join(value.split()))
    return {name: b",".join(stated[name]) for name in sorted(stated)}


def _recoded(text: bytes) -> bytes:
    """AWS decodes what it is sent, taking a plus for a space, and encodes that in its one way."""
    return quote_from_bytes(unquote_to_bytes(text.replace(b"+", b" ")), safe="").encode()


def _parameters(query: bytes) -> list[tuple[bytes, bytes]]:
    pairs = (each.partition(b"=") for each in query.split(b"&") if each)
    return sorted((_recoded(name), _recoded(value)) for name, _, value in pairs)


def _s3_path(path: bytes) -> bytes:
    """Dots and doubled slashes are part of an object's key."""
    return b"/".join(map(_recoded, path.split(b"/")))


def _normal_path(path: bytes) -> bytes:
    """It is encoded as it stands, so what came encoded is then so twice."""
    normal = posixpath.normpath(b"/" + path.lstrip(b"/"))
    ending = b"/" if normal != b"/" and path.endswith(b"/") else b""
    return quote_from_bytes(normal + ending).encode()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
