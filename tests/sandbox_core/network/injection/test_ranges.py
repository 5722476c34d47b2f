"""Ranged requests to a credential's host: the right bytes, and never a piece of the secret."""

import base64
import email
import hashlib
import json
import random
import re

import pytest

from tests.sandbox_core.network.fake_provider import REAL, STARS, sent
from tests.sandbox_core.network.rig import API, RESET, either_version
from tests.support import s3

FILE = random.Random(0).randbytes(800_000)
URL = f"https://{API}/file"


class Files:
    """Serves `content` at every path, as RFC 9110 says, and counts the bytes."""

    def __init__(self, content=FILE, *, most_ranges=100, most_bytes=10**9):
        self.content, self.most_ranges, self.most_bytes = content, most_ranges, most_bytes
        self.sent_bytes = 0

    def __call__(self, server, connection):
        while True:
            server.requests.append(asked := connection.message())
            status, headers, body = self.answer(asked)
            checksum = base64.b64encode(hashlib.sha256(body).digest()).decode()
            headers += [f"Content-Digest: sha-256=:{checksum}:", f"Content-Length: {len(body)}"]
            lines = [f"HTTP/1.1 {status} X", 'ETag: "now"', "Accept-Ranges: bytes", *headers]
            body = b"" if asked.line.startswith("HEAD") else body
            self.sent_bytes += len(body)
            connection.send("\r\n".join([*lines, "", ""]).encode() + body)

    def answer(self, asked):
        size = len(self.content)
        text = "".join(asked.all("x-ms-range") or asked.all("range") or asked.all("x-own-range"))
        wanted = re.findall(r"(\d*)-(\d*)", text)
        if not 0 < len(wanted) <= self.most_ranges or asked.all("if-range") == ['"before"']:
            return 200, ["Content-Type: a/b"], self.content
        parts = []
        for first, last in wanted:
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1 if first and last else size, start + self.most_bytes)
            if start < stop:
                place = f"Content-Range: bytes {start}-{stop - 1}/{size}"
                parts.append((["Content-Type: a/b", place], self.content[start:stop]))
        if not parts:
            return 416, [f"Content-Range: bytes */{size}"], b""
        if len(parts) == 1:
            return 206, *parts[0]
        body = b"".join(
            "\r\n".join(["--cut here", *head, "", ""]).encode() + data + b"\r\n"
            for head, data in parts
        )
        kind = 'Content-Type: multipart/byteranges; boundary="cut here"'
        return 206, [kind], body + b"--cut here--\r\n"


def parts_of(answer):
    assert answer.status == 206
    (kind,) = answer.all("content-type")
    if answer.all("content-range"):
        assert (kind, answer.all("content-length")) == ("a/b", [str(len(answer.body))])
        return [(*answer.all("content-range"), answer.body)]
    message = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + answer.body)
    assert not message.defects
    assert {part["Content-Type"] for part in message.get_payload()} == {"a/b"}
    return [(p["Content-Range"], p.get_payload(decode=True)) for p in message.get_payload()]


def expected(content, *spans):
    return [(f"bytes {a}-{b}/{len(content)}", content[a : b + 1]) for a, b in spans]


def test_curl_gets_a_range_and_resumes_a_download(rig, new_lease, clients):
    rig.serve(API, 443, Files())
    signed_in = ("-H", new_lease().bearer, URL)
    assert len(eight := clients.curl("-r", "10-17", *signed_in)) == 8
    assert eight == FILE[10:18]
    (clients.directory / "file").write_bytes(FILE[:300_001])
    for _ in ("the rest", "nothing more"):
        assert clients.run("curl", "-sS", "-C", "-", "-O", *signed_in).returncode == 0
        is_whole = (clients.directory / "file").read_bytes() == FILE
        assert is_whole


@either_version
@pytest.mark.parametrize(
    ("header", "spans"),
    [
        ("Range: bytes=0-0", [(0, 0)]),
        ("Range: BYTES=400000-400007", [(400_000, 400_007)]),
        ("Range: bytes=799990-", [(799_990, 799_999)]),
        ("Range: bytes=799990-9999999999999999999", [(799_990, 799_999)]),
        ("Range: bytes=-5", [(799_995, 799_999)]),
        (
            "Range: bytes=0-1, 5-6,400000-400001,-2",
            [(0, 1), (5, 6), (400_000, 400_001), (799_998, 799_999)],
        ),
        ("Range: bytes=10-20,15-30,800000-", [(10, 30)]),
        ("Range: bytes=799000-799500,-600", [(799_000, 799_999)]),
        ("X-Ms-Range: bytes=500-507", [(500, 507)]),
    ],
)
def test_a_range_gets_just_its_bytes_and_costs_little_more(rig, new_lease, header, spans):
    rig.serve(API, 443, files := Files())
    lease = new_lease()
    connection = rig.open(API)
    for signed_in in ([lease.bearer], []):
        answer = connection.ask("GET /", header, *signed_in)
        assert answer.all("content-digest") == []
        found = parts_of(answer)
        # Where the server's parts meet, one range may come as two.
        assert b"".join(data for _, data in found) == b"".join(FILE[a : b + 1] for a, b in spans)
        assert found == expected(FILE, *spans) or "-600" in header
    assert files.sent_bytes < 5000


@either_version
def test_ranges_share_one_connection_to_the_server(rig, new_lease):
    server, lease = rig.serve(API, 443, Files()), new_lease()
    connection = rig.open(API)
    for start in range(0, 800_000, 200_000):
        answer = connection.ask("GET /", lease.bearer, f"Range: bytes={start}-{start + 199_999}")
        is_right = parts_of(answer) == expected(FILE, (start, start + 199_999))
        assert is_right
    assert len(server.connections) == 1


@either_version
@pytest.mark.parametrize("text", ["800000-", "800001-800002", "900000-", "-0", "800000-,800009-"])
def test_a_range_beyond_the_end_is_unsatisfiable(rig, new_lease, text):
    rig.serve(API, 443, Files())
    lease = new_lease()
    answer = rig.open(API).ask("GET /", lease.bearer, f"Range: bytes={text}")
    assert (answer.status, answer.all("content-range")) == (416, ["bytes */800000"])


@either_version
@pytest.mark.parametrize("most_ranges", [100, 1], ids=["in parts", "whole"])
def test_if_range_gets_the_ranges_only_of_a_file_that_has_not_changed(rig, new_lease, most_ranges):
    rig.serve(API, 443, Files(most_ranges=most_ranges))
    headers = (new_lease().bearer, "Range: bytes=5-6,9000-9001")
    same = rig.open(API).ask("GET /", *headers, 'If-Range: "now"')
    assert parts_of(same) == expected(FILE, (5, 6), (9000, 9001))
    changed = rig.open(API).ask("GET /", *headers, 'If-Range: "before"')
    assert (changed.status, changed.body == FILE) == (200, True)


@either_version
@pytest.mark.parametrize("form", [bytes, base64.b64encode, lambda data: data.hex().encode()])
def test_an_echo_cannot_be_pieced_together_or_found_by_its_refusals(rig, new_lease, form):
    echo = form(REAL.encode())
    content = b"a" * 150 + echo + b"z" * 150
    rig.serve(API, 443, Files(content))
    lease, masked = new_lease(), content.replace(echo, b"*" * len(echo))
    connection, size = rig.open(API), len(content)
    for at in range(140, 160 + len(echo)):
        for text, spans in {
            f"{at}-{at}": [(at, at)],
            f"0-{at}": [(0, at)],
            f"{at}-": [(at, size - 1)],
            f"-{size - at}": [(at, size - 1)],
            f"0-0,{at}-{at}": [(0, 0), (at, at)],
        }.items():
            answer = connection.ask("GET /", lease.bearer, f"Range: bytes={text}")
            assert parts_of(answer) == expected(masked, *spans)


@either_version
def test_a_server_that_sends_less_than_was_asked_for_shows_no_start_of_the_secret(rig, new_lease):
    content = b"a" * 195 + REAL.encode() + b"z" * 200
    rig.serve(API, 443, Files(content, most_bytes=200))
    lease = new_lease()
    ((place, data),) = parts_of(rig.open(API).ask("GET /", lease.bearer, "Range: bytes=0-"))
    assert (place, set(data)) == (f"bytes 0-{len(data) - 1}/{len(content)}", set(b"a"))


@either_version
@pytest.mark.parametrize(
    ("line", "headers", "status"),
    [
        ("GET /", ["X-Own-Range: bytes=0-5"], 502),
        ("PUT /", ["Range: bytes=0-5"], 502),
        ("GET /", ["Range: chars=0-5"], 403),
        ("GET /", ["Range: bytes=5-0"], 403),
        ("GET /", ["Range: bytes=0-99", "Range: bytes=0-5"], 403),
        ("GET /", ["Range: bytes=" + "0-5," * 300], 403),
        ("GET /", ["X-Own-Range: bytes=0-"], 206),
    ],
)
def test_a_piece_that_could_not_be_widened_is_an_error(rig, new_lease, line, headers, status):
    rig.serve(API, 443, Files(REAL.encode()))
    lease = new_lease()
    answer = rig.open(API).ask(line, lease.bearer, *headers)
    assert (answer.status, answer.body == STARS) == (status, status == 206)


@either_version
def test_a_range_that_says_where_to_write_is_not_changed(rig, new_lease):
    server, lease = rig.serve(API), new_lease()
    assert rig.fetch(API, 443, "PUT /", lease.bearer, "Range: bytes=512-515", body=b"data") == 200
    assert sent(server, "range") == ["bytes=512-515"]


def test_head_tells_of_a_range_and_not_its_checksum(rig, new_lease):
    rig.serve(API, 443, Files())
    asking = f"HEAD / HTTP/1.1\r\nHost: {API}\r\nRange: bytes=5-5\r\n{new_lease().bearer}\r\n\r\n"
    head = rig.open(API).send(asking.encode()).head()
    found = [head.all(name) for name in ("content-range", "content-length", "content-digest")]
    assert found == [["bytes 5-5/800000"], ["1"], []]


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (b"Content-Range: bytes 0-3/4\r\nContent-Length: 4\r\n\r\nabcd", 206),
        (b"Content-Range: bytes 0-3/4\r\nContent-Length: 3\r\n\r\nabc", 502),
        (b"Content-Range: bytes 2-3/4\r\nContent-Length: 2\r\n\r\ncd", 502),
        (b"Content-Range: bytes 0-3/*\r\nContent-Length: 4\r\n\r\nabcd", 502),
        (b"Content-Length: 4\r\n\r\nabcd", 502),
        (
            b"Content-Range: bytes 0-1/2\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\nab",
            502,
        ),
        (
            b"Content-Range: bytes 0-3/4\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
            RESET,
        ),
    ],
    ids=["right", "short", "late", "no size", "no place", "packed", "ends early"],
)
def test_a_servers_wrong_part_is_no_success(rig, new_lease, answer, outcome):
    def handler(server, connection):
        connection.message()
        connection.send(b"HTTP/1.1 206 X\r\n" + answer)

    rig.serve(API, 443, handler)
    assert rig.fetch(API, 443, "GET /", new_lease().bearer, "Range: bytes=1-2") == outcome


def test_an_s3_client_that_signs_its_range_gets_it(rig, new_lease, provider, clients):
    key = s3.Key("ASIAEXAMPLEKEYID0001", "the-secret-access-key", "the-session-token")
    provider.more_fields = {
        "access_key_id": key.id,
        "secret_access_key": key.secret,
        "session_token": key.token,
    }
    server = rig.serve(API, 443, Files(FILE + key.token.encode()))
    lease = new_lease(
        written=f'[credentials.api]\nprovider = "aws_sts"\nhosts = ["{API}"]\n'
        f"region = 'eu-west-1'\nrole_arn = '{s3.ROLE_ARN}'\npolicy = '{json.dumps(s3.POLICY)}'"
    )
    with clients.s3(lease.placeholder) as client:

        def get(text):
            return client.get_object(Bucket="bucket", Key="a", Range=f"bytes={text}")["Body"].read()

        assert (get("1000-1007"), get("-4")) == (FILE[1000:1008], b"****")
        with pytest.raises(client.exceptions.ClientError, match="InvalidRange"):
            get(f"{len(FILE) + len(key.token)}-")
    for asked in server.requests:
        headers = [line.split(": ", 1) for line in asked.raw.decode().split("\r\n")[1:-2]]
        assert "range" in s3.verify("GET", "/bucket/a", headers, b"", {key.id: key}).signed_headers
