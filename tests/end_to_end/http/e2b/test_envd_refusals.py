"""What the routes inside a sandbox refuse, each beside the same request being allowed."""

import gzip
import json
import struct

import e2b
import httpx2
import pytest

from mcp_server.http.e2b import envd
from mcp_server.http.exchanges import MAX_JSON_BYTES
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from tests.support.hosted import audit, eventually, new_token, set_policy

pytestmark = pytest.mark.slow

PROCESS, FILESYSTEM = "/process.Process/", "/filesystem.Filesystem/"
STREAMS = ("Start", "Connect", "StreamInput", "WatchDir")
OCTETS = {"content-type": "application/octet-stream"}


def enveloped(text):
    return struct.pack(">BI", 0, len(text)) + text


class Envd:
    """Speaks to a sandbox as the SDKs do, but sends whatever it is given."""

    def __init__(self, served, box, name=None):
        self.http = served.rest()
        self.http.headers["E2b-Sandbox-Id"] = name or box.sandbox_id
        self.http.headers["X-Access-Token"] = box._envd_access_token
        self.http.headers["E2B-Traffic-Access-Token"] = box.traffic_access_token

    def outcome(self, method, path, body, **headers):
        """`ok`, or Connect's name for the error. A stream is left after its first message."""
        is_stream = path.endswith(STREAMS)
        if not isinstance(body, bytes):
            body = enveloped(json.dumps(body).encode()) if is_stream else json.dumps(body).encode()
        kind = "application/connect+json" if is_stream else "application/json"
        headers = (OCTETS if path.split("?")[0] == "/files" else {"content-type": kind}) | headers
        with self.http.stream(method, path, content=body, headers=headers) as response:
            if not response.is_success:
                names = {400: "invalid_argument", 401: "unauthenticated", 403: "permission_denied"}
                code = json.loads(response.read())["code"]
                return names.get(code, code)
            if not is_stream:
                response.read()
                return "ok"
            first = next(chunks := response.iter_bytes())
            chunks.close()
            return json.loads(first[5:])["error"]["code"] if first[0] else "ok"


def every_request(box):
    """In an order in which each succeeds."""
    box.files.make_dir("d")
    process = {"process": {"pid": box.commands.run("sleep 999", background=True, stdin=True).pid}}
    watcher = {"watcherId": box.files.watch_dir("d")._watcher_id}
    posts = {
        f"{PROCESS}Start": {"process": {"cmd": "true"}},
        f"{PROCESS}List": {},
        f"{PROCESS}Connect": process,
        f"{PROCESS}Update": process | {"pty": {"size": {"rows": 1, "cols": 1}}},
        f"{PROCESS}SendInput": process | {"input": {"stdin": "eA=="}},
        f"{PROCESS}StreamInput": {"start": process},
        f"{PROCESS}CloseStdin": process,
        f"{PROCESS}SendSignal": process | {"signal": "SIGNAL_SIGTERM"},
        **{f"{FILESYSTEM}{name}": {"path": "d"} for name in ("Stat", "ListDir", "WatchDir")},
        f"{FILESYSTEM}CreateWatcher": {"path": "d"},
        f"{FILESYSTEM}GetWatcherEvents": watcher,
        f"{FILESYSTEM}RemoveWatcher": watcher,
        f"{FILESYSTEM}MakeDir": {"path": "e"},
        f"{FILESYSTEM}Move": {"source": "e", "destination": "g"},
        f"{FILESYSTEM}Remove": {"path": "g"},
        "/files?path=f": b"x",
        "/execute": {"code": "1"},
        "/contexts": {"language": "python"},
        "/contexts/python-default/restart": b"",
    }
    return [
        *(("POST", path, body) for path, body in posts.items()),
        ("GET", "/files?path=f", b""),
        ("GET", "/contexts", b""),
        ("DELETE", "/contexts/python-default", b""),
    ]


def test_each_route_is_refused_to_another_tenant_and_to_a_narrowed_key(box, create, served, globex):
    requests = every_request(box)
    covered = {("GET", "/health")} | {
        (method, path.split("?")[0].replace("python-default", "{id}"))
        for method, path, _ in requests
    }
    assert covered == {(method, path) for path, methods in envd.PATHS.items() for method in methods}

    theirs = create(api_key=new_token(served.sandbox, "globex", for_e2b=True))
    key = new_token(served.sandbox, "acme", for_e2b=True, tools=("extend_machine", "list_machines"))
    narrowed = e2b.Sandbox.connect(box.sandbox_id, api_key=key)
    for client, wanted in (
        (Envd(served, theirs, box.sandbox_id), "unauthenticated"),
        (Envd(served, narrowed), "permission_denied"),
        (Envd(served, box), "ok"),
    ):
        assert {each[:2]: client.outcome(*each) for each in requests} == {
            each[:2]: wanted for each in requests
        }
        assert (client.outcome("GET", "/health", b"") == "ok") == (wanted != "unauthenticated")

    client.http.headers["X-Access-Token"] = box.traffic_access_token
    assert client.outcome("POST", "/execute", {"code": "1"}) == "unauthenticated"

    assert box.commands.run("id -u", user="root").stdout == "0\n"
    set_policy(served.sandbox, "acme", "allow_root = false")
    for as_root in (box.commands.run, box.files.read, box.files.list):
        with pytest.raises(e2b.SandboxException, match="allow_root"):
            as_root("true", user="root")


def test_bad_and_oversized_messages_get_a_clear_error(box, served):
    client = Envd(served, box)
    for method, path, good in every_request(box):
        if isinstance(good, dict):
            wrap = enveloped if path.endswith(STREAMS) else bytes
            bad = [wrap(text) for text in (b"{", b"[]", b'{"a":[' + b"0," * 5000 + b"0]}")]
            bad += [{key: [0] for key in good}] if good else []
            if wrap is enveloped:
                bad += [b"", b"\0\0", enveloped(b"{}")[:-1], b"\1\0\0\0\2{}", b"\0\xff\xff\xff\xff"]
            assert {client.outcome(method, path, each) for each in bad} == {"invalid_argument"}, (
                path
            )
            as_form = client.outcome(method, path, good, **{"content-type": "text/plain"})
            assert as_form in ("invalid_argument", 415), path
            if wrap is bytes:
                assert status_for_length(served, client, path, MAX_JSON_BYTES + 1) == 413
        assert client.outcome(method, path, good) == "ok", path
    for headers in ({"connect-timeout-ms": "-1"}, {"authorization": "Basic !"}):
        assert client.outcome("POST", f"{FILESYSTEM}Stat", {}, **headers) == "invalid_argument"
    assert client.outcome("POST", f"{FILESYSTEM}Remove", {}) == "invalid_argument"
    assert status_for_length(served, client, "/files?path=f", MAX_COPY_BYTES + 1) == 413


def status_for_length(served, client, path, size_bytes):
    """It comes with none of the body sent."""
    headers = {**client.http.headers, "content-type": "application/json", "host": "localhost"}
    lines = [f"POST {path} HTTP/1.1", f"content-length: {size_bytes}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    with served.connect() as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return int(connection.recv(4096).split()[1])


def test_a_broken_upload_leaves_the_old_file_and_a_download_is_never_a_page(box, served):
    client, page = Envd(served, box), b"<script>alert(1)</script>"
    form = httpx2.Request("POST", served.url, files={"file": ("p.html", page)})
    as_form, zipped = {"content-type": form.headers["content-type"]}, {"content-encoding": "gzip"}
    assert client.outcome("POST", "/files", gzip.compress(form.read()), **as_form, **zipped) == "ok"
    for path, body, headers in (
        ("/files", form.read().replace(page, b"cut").rpartition(b"\r\n--")[0], as_form),
        ("/files", b"no form", as_form),
        ("/files", b"no path", {}),
        ("/files?path=a%00b", b"", {}),
        (f"/files?path={'a' * 5000}", b"", {}),
        ("/files?path=p.html", gzip.compress(b"cut")[:-1], zipped),
        ("/files?path=p.html", b"not gzip", zipped),
        ("/files?path=p.html", b"x", {"content-encoding": "br"}),
        ("/files?path=p.html", b"x", {"content-type": "text/plain"}),
    ):
        assert client.outcome("POST", path, body, **headers) == "invalid_argument", body
    assert client.outcome("GET", "/files?path=a%00b", b"") == "invalid_argument"
    assert box.commands.run("ls -A").stdout == "p.html\n"

    response = client.http.get("/files?path=p.html")
    assert (response.content, response.headers["content-type"]) == (page, OCTETS["content-type"])
    assert response.headers["content-disposition"] == "attachment"
    assert "sandbox" in response.headers["content-security-policy"]


def test_revoking_a_key_ends_its_streams(box, served):
    key = new_token(served.sandbox, "acme", for_e2b=True)
    theirs = e2b.Sandbox.connect(box.sandbox_id, api_key=key)
    command = theirs.commands.run("sleep 999", background=True, timeout=0)
    (record, *_) = eventually(
        lambda: audit(served.sandbox, machine=box.sandbox_id, command="sleep 999")
    )
    served.sandbox.cli("token", "revoke", record["who"].removeprefix("token:"))
    with pytest.raises((e2b.SandboxException, e2b.AuthenticationException)):
        command.wait()
    with pytest.raises(e2b.AuthenticationException):
        theirs.commands.list()
    assert [each.pid for each in box.commands.list()] == [command.pid]
