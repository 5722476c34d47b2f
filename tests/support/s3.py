"""Stand-ins for S3 and STS, with a SigV4 verifier that shares no code with firecell or botocore.

In a `BaseHTTPRequestHandler` that speaks HTTP/1.1, which sends 100 Continue by itself:

    status, headers, body = aws.answer(self, read_body(self))
"""

import base64
import hashlib
import hmac
import io
import os
import re
import secrets
import string
import threading
import time
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

ROLE_ARN = "arn:aws:iam::123456789012:role/agent"
POLICY = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::bucket/*"}],
}
_UNRESERVED = (string.ascii_letters + string.digits + "-._~").encode()
_UNSIGNED_CHUNKS = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
_MAX_SKEW_S = 300


class AwsError(Exception):
    def __init__(self, code, status=403):
        super().__init__(code)
        self.code, self.status = code, status


@dataclass(frozen=True)
class Key:
    id: str
    secret: str
    token: str | None = None
    expires_at: float = float("inf")


@dataclass(frozen=True)
class Verified:
    key: Key
    region: str
    service: str
    signed_headers: list


def _encode(data):
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in data)


def _decode(text):
    data = text.encode("latin-1").replace(b"+", b" ")
    return re.sub(rb"%([0-9A-Fa-f]{2})", lambda found: bytes([int(found[1], 16)]), data)


def _canonical_path(path, service):
    if service == "s3":
        return "/".join(_encode(_decode(segment)) for segment in path.split("/"))
    normal = os.path.normpath("/" + path.lstrip("/"))
    if path.endswith("/") and normal != "/":
        normal += "/"
    return "/".join(_encode(segment.encode("latin-1")) for segment in normal.split("/"))


def _canonical_query(query):
    pairs = []
    for parameter in filter(None, query.split("&")):
        name, value = [*parameter.split("=", 1), ""][:2]
        pairs.append([_encode(_decode(name)), _encode(_decode(value))])
    return "&".join(f"{name}={value}" for name, value in sorted(pairs))


def _mac(key, text):
    return hmac.new(key, text.encode(), hashlib.sha256).digest()


def verify(method, target, headers, body, keys, now=None):
    """`headers` are pairs of Latin-1 text, and `keys` are by their IDs. Raises AwsError."""
    found, now = {}, time.time() if now is None else now
    for name, value in headers:
        found.setdefault(name.lower(), []).append(re.sub("[ \t]+", " ", value).strip(" "))
    found = {name: ",".join(values) for name, values in found.items()}
    try:
        algorithm, rest = found["authorization"].split(" ", 1)
        parts = dict(part.strip().split("=") for part in rest.split(","))
        key_id, day, region, service, terminator = parts["Credential"].split("/")
        names, signature = parts["SignedHeaders"].split(";"), parts["Signature"]
        lines, stamp = [f"{name}:{found[name]}" for name in names], found["x-amz-date"]
        signed_at = datetime.strptime(stamp, "%Y%m%dT%H%M%S%z").timestamp()
    except (KeyError, ValueError):
        raise AwsError("AuthorizationHeaderMalformed", 400) from None
    if (algorithm, terminator, day) != ("AWS4-HMAC-SHA256", "aws4_request", stamp[:8]):
        raise AwsError("AuthorizationHeaderMalformed", 400)
    if (key := keys.get(key_id)) is None:
        raise AwsError("InvalidAccessKeyId" if service == "s3" else "InvalidClientTokenId")
    if found.get("x-amz-security-token") != key.token:
        raise AwsError("InvalidToken", 400)
    if key.expires_at <= now:
        raise AwsError("ExpiredToken", 400)
    if abs(now - signed_at) > _MAX_SKEW_S:
        raise AwsError("RequestTimeTooSkewed")
    must_be_signed = {"host", *(name for name in found if name.startswith("x-amz-"))}
    if names != sorted(set(names)) or not must_be_signed <= set(names):
        raise AwsError("AccessDenied")
    if service == "s3" and "x-amz-content-sha256" not in found:
        raise AwsError("InvalidRequest", 400)

    actual = hashlib.sha256(body).hexdigest()
    payload = found.get("x-amz-content-sha256", actual)
    path, _, query = target.partition("?")
    canonical = [method, _canonical_path(path, service), _canonical_query(query), *lines]
    canonical += ["", ";".join(names), payload]
    hashed = hashlib.sha256("\n".join(canonical).encode("latin-1")).hexdigest()
    to_sign = f"{algorithm}\n{stamp}\n{day}/{region}/{service}/aws4_request\n{hashed}"
    regional = _mac(_mac(f"AWS4{key.secret}".encode(), day), region)
    if _mac(_mac(_mac(regional, service), "aws4_request"), to_sign).hex() != signature:
        raise AwsError("SignatureDoesNotMatch")
    if payload not in (actual, "UNSIGNED-PAYLOAD", _UNSIGNED_CHUNKS):
        raise AwsError("XAmzContentSHA256Mismatch", 400)
    return Verified(key, region, service, names)


def _unchunk(stream):
    """The data and the trailers. HTTP's chunks and aws-chunked have the same form."""
    pieces, trailers = [], {}
    while size := int(stream.readline().split(b";")[0], 16):
        pieces.append(stream.read(size))
        stream.readline()
    while line := stream.readline().strip():
        name, _, value = line.decode().partition(":")
        trailers[name.lower()] = value.strip()
    return b"".join(pieces), trailers


def read_body(handler):
    if handler.headers["Transfer-Encoding"] == "chunked":
        return _unchunk(handler.rfile)[0]
    return handler.rfile.read(int(handler.headers.get("Content-Length", 0)))


def _crc32(data):
    return base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()


def without_aws(directory):
    """An environment in which botocore finds no keys, and asks no server for any.

    All other variables that start with AWS_ must be unset, as `isolate` does.
    """
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(directory / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(directory / "aws-credentials"),
        "BOTO_CONFIG": str(directory / "boto-config"),
    }


def isolate(monkeypatch, directory):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in without_aws(directory).items():
        monkeypatch.setenv(name, value)


class Aws:
    """STS at `POST /`, and otherwise S3 by path style, where every bucket exists."""

    def __init__(self):
        # It can only assume the role. S3 takes only the keys that STS issued.
        self.host_key = Key("AKIA" + secrets.token_hex(8).upper(), secrets.token_urlsafe(30))
        self.issued = []
        # The parameters of each AssumeRole that was granted, such as Policy.
        self.assumed = []
        # In place of DurationSeconds.
        self.lifetime_s = None
        # By "bucket/key".
        self.objects = {}
        # What S3 accepted, and the code of each refusal.
        self.verified = []
        self.refused = []

    def host_environment(self, directory):
        """For the process that runs the provider."""
        return without_aws(directory) | {
            "AWS_ACCESS_KEY_ID": self.host_key.id,
            "AWS_SECRET_ACCESS_KEY": self.host_key.secret,
        }

    def answer(self, handler, body):
        """The status, headers and body. The caller adds Content-Length."""
        target = handler.requestline.split()[1]  # `path` has lost any doubled first slash.
        request = (handler.command, target, handler.headers.items(), body)
        try:
            if request[:2] == ("POST", "/"):
                return self._sts(verify(*request, {self.host_key.id: self.host_key}), body)
            verified = verify(*request, {key.id: key for key in self.issued})
            return self._s3(verified, handler.command, target, handler.headers, body)
        except AwsError as error:
            self.refused.append(error.code)
            text = f"<Error><Code>{error.code}</Code><Message>Refused.</Message></Error>"
            if request[:2] == ("POST", "/"):
                text = f"<ErrorResponse>{text}</ErrorResponse>"
            return error.status, {"Content-Type": "text/xml"}, text.encode()

    def _sts(self, verified, body):
        asked = dict(parse_qsl(body.decode()))
        if (verified.service, asked["Action"], asked["RoleArn"]) != ("sts", "AssumeRole", ROLE_ARN):
            raise AwsError("AccessDenied")
        duration_s = int(asked.get("DurationSeconds", 3600))
        is_named = re.fullmatch(r"[\w+=,.@-]{2,64}", asked["RoleSessionName"], re.ASCII)
        if not (is_named and 900 <= duration_s <= 3600):
            raise AwsError("ValidationError", 400)
        key = Key(
            "ASIA" + secrets.token_hex(8).upper(),
            base64.b64encode(secrets.token_bytes(30)).decode(),
            base64.b64encode(secrets.token_bytes(200)).decode(),
            int(time.time()) + (self.lifetime_s or duration_s),
        )
        self.issued.append(key)
        self.assumed.append(asked)
        expiration = datetime.fromtimestamp(key.expires_at, UTC)
        text = f"""<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
          <AssumeRoleResult><Credentials>
            <AccessKeyId>{key.id}</AccessKeyId>
            <SecretAccessKey>{key.secret}</SecretAccessKey>
            <SessionToken>{key.token}</SessionToken>
            <Expiration>{expiration:%Y-%m-%dT%H:%M:%SZ}</Expiration>
          </Credentials></AssumeRoleResult>
        </AssumeRoleResponse>"""
        return 200, {"Content-Type": "text/xml"}, text.encode()

    def _s3(self, verified, method, target, headers, body):
        if verified.service != "s3":
            raise AwsError("AuthorizationHeaderMalformed", 400)
        name = _decode(target.partition("?")[0][1:]).decode()
        if method == "PUT":
            checksums = headers
            if headers["x-amz-content-sha256"] == _UNSIGNED_CHUNKS:
                body, checksums = _unchunk(io.BytesIO(body))
                if len(body) != int(headers["x-amz-decoded-content-length"]):
                    raise AwsError("IncompleteBody", 400)
            if checksums.get("x-amz-checksum-crc32") not in (None, _crc32(body)):
                raise AwsError("BadDigest", 400)
            self.objects[name] = body
        elif method not in ("GET", "HEAD"):
            raise AwsError("NotImplemented", 501)
        elif name not in self.objects:
            raise AwsError("NoSuchKey", 404)
        self.verified.append(verified)
        data = self.objects[name]
        about = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "x-amz-checksum-crc32": _crc32(data)}
        return 200, about, b"" if method == "PUT" else data


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _handle(self):
        status, headers, body = self.server.aws.answer(self, read_body(self))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = _handle  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def serving(aws):
    """By itself on the loopback, with no TLS. Gives its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.aws = aws
        server.handle_error = lambda *_: None  # Connections are cut on purpose.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
