"""The routes that look at, arrange and watch files."""

from datetime import datetime

import pytest

from tests.support.hosted import refusal, set_policy

pytestmark = pytest.mark.slow


class Files:
    def __init__(self, client, machine):
        self.client, self.machine = client, machine

    def ask(self, method, route, **arguments):
        place = "params" if method in ("GET", "DELETE") or route == "file" else "json"
        return self.client.request(method, f"{self.machine}/{route}", **{place: arguments})

    def ok(self, method, route, **arguments):
        response = self.ask(method, route, **arguments)
        assert response.is_success, response.text
        return response.json()

    def run(self, command, **arguments):
        return self.client.run(self.machine, command, **arguments)

    def watch(self, path, **arguments):
        return f"watches/{self.ok('POST', 'watches', path=path, **arguments)['watch']}"

    def events_until(self, watch, last):
        seen = []
        while last not in seen:
            events = self.ok("GET", watch, wait_s=30)["events"]
            assert events, seen
            seen += [f"{each['kind']} {each['name']}" for each in events]
        return seen


@pytest.fixture
def files(acme):
    return Files(acme, acme.create())


def test_files_are_described_and_listed_in_pages(files):
    files.run(
        "mkdir -p d/sub/deep d/shut; echo hello > d/file; chmod 640 d/file; ln -s file d/link; "
        "touch -d @1000000000.5 d/file; touch $'d/bad\\xff' d/sub/deep/x d/shut/y; chmod 0 d/shut"
    )
    entry = files.ok("GET", "path", path="d/link")["entry"]
    assert datetime.fromisoformat(entry.pop("modified_at")).timestamp() == 1_000_000_000.5
    assert entry == {
        "name": "link",
        "path": "/home/agent/d/link",
        "kind": "file",
        "size_bytes": 6,
        "mode": 0o640,
        "owner": "agent",
        "group": "agent",
        "target": "file",
        "target_kind": "file",
        "attributes": {},
    }
    assert files.ok("GET", "path", path="d/link", follow_links=False)["entry"]["kind"] == "link"

    def listed(**arguments):
        page = files.ok("GET", "directory", path="d", **arguments)
        names = [each["path"].removeprefix("/home/agent/d/") for each in page["entries"]]
        return names, page["next_offset"]

    assert listed() == (["bad\\xff", "file", "link", "shut", "sub"], None)
    assert listed(depth=2, offset=3, limit=2) == (["shut", "sub"], 5)
    assert listed(depth=3, offset=5) == (["sub/deep", "sub/deep/x"], None)
    as_root = files.ok("GET", "directory", path="/home/agent/d/shut", user="root")
    assert [each["name"] for each in as_root["entries"]] == ["y"]


def test_a_model_gets_a_directory_sanitized_and_in_pages(files):
    files.run("mkdir -p d/a many; touch $'d/b\\rgood'; touch many/{1000..1699}")
    shown = files.ok("GET", "text", path="d")
    assert (shown["entries"][0], shown["entries"][1].isprintable()) == ("a/", True)
    assert (bool(shown["sanitized"]), shown["next_line"]) == (True, None)
    first = files.ok("GET", "text", path="many")
    rest = files.ok("GET", "text", path="many", start_line=first["next_line"])
    assert first["entries"] + rest["entries"] == [str(n) for n in range(1000, 1700)]


def test_files_are_made_moved_and_removed(files):
    assert [files.ok("PUT", "directory", path="a/b")["existed"] for _ in range(2)] == [False, True]
    made = files.ok("PUT", "directory", path="/tmp/theirs", user="nobody")["entry"]
    assert (made["kind"], made["owner"], made["group"]) == ("directory", "nobody", "nogroup")
    files.run("echo one > a/b/f; echo two > g; mkdir kept; touch kept/k; ln -s ~/kept a/link")
    files.ok("POST", "move", source="g", destination="a/b/f", overwrite=True)
    moved = files.ok("POST", "move", source="a", destination="/dev/shm/new/a")
    assert moved["entry"]["path"] == "/dev/shm/new/a"
    assert files.run("cat /dev/shm/new/a/b/f; ls; ln -s kept link") == "two\nkept\n"
    files.ok("DELETE", "path", path="link/", recursive=True)
    files.ok("DELETE", "path", path="/dev/shm/new", recursive=True)
    assert files.run("ls /dev/shm; find *") == "kept\nkept/k\n"


def test_each_route_tells_why_a_path_will_not_do(files):
    files.run("mkdir d; touch f d/f shut; chmod 0 shut")
    usual = {"/root/x": "not_permitted", "f/x": "not_directory"}
    missing = usual | {"nothing": "no_such_file"}
    cases = {
        ("GET", "file"): missing | {"d": "is_directory", "shut": "not_permitted"},
        ("PUT", "file"): usual | {"d": "is_directory", "shut": "not_permitted"},
        ("GET", "text"): missing,
        ("GET", "path"): missing,
        ("GET", "directory"): missing | {"f": "not_directory"},
        ("POST", "watches"): missing | {"f": "not_directory"},
        ("PUT", "directory"): usual | {"f": "exists"},
        ("DELETE", "path"): missing | {"d": "not_empty", "/": "bad_path", "d/..": "bad_path"},
    }
    codes = {"no_such_file": "not_found", "exists": "already_exists"}
    for route, reasons in cases.items():
        for path, reason in reasons.items():
            error = files.ask(*route, path=path).json()["error"]
            wanted = (codes.get(reason, "invalid_argument"), reason)
            assert (error["code"], error.get("reason")) == wanted, (route, path)
    for source, destination, overwrite, reason in [
        ("nothing", "x", False, "no_such_file"),
        ("f", "shut", False, "exists"),
        ("f", "d", True, "is_directory"),
        ("d", "f", True, "not_directory"),
        ("f", "/etc/f", False, "not_permitted"),
    ]:
        move = {"source": source, "destination": destination, "overwrite": overwrite}
        assert files.ask("POST", "move", **move).json()["error"]["reason"] == reason


def test_a_watch_tells_what_happens_until_its_directory_has_gone(files):
    files.run("mkdir -p d/old")
    flat, deep = files.watch("d"), files.watch("d", recursive=True)
    assert files.ok("GET", flat)["events"] == []
    files.ok("PUT", "text", path="d/f", text="hello")
    files.run("cd d; touch old/x; chmod 600 f; mv f g; rm g")
    story = ["create f", "write f", "chmod f", "chmod f", "rename f", "create g", "remove g"]
    assert files.events_until(flat, "remove g") == story
    assert len(files.ok("GET", flat, offset=2)["events"]) == 5
    assert "create old/x" in files.events_until(deep, "remove g")
    files.run("mkdir -p d/new/sub; echo text > d/new/sub/y")
    files.events_until(deep, "write new/sub/y")
    files.run("mv d/new d/moved")
    files.events_until(deep, "create moved/sub/y")

    files.ok("POST", "suspend", hibernate=True)
    assert files.ok("GET", deep)["events"] == []
    assert files.client.ok("GET", files.machine)["state"] == "hibernated"
    files.run("rm d/moved/sub/y")
    files.events_until(deep, "remove moved/sub/y")

    files.run("rm -r d")
    while not (read := files.ok("GET", flat, wait_s=30))["ended"]:
        assert read["events"]
    files.ok("DELETE", flat)
    assert refusal(files.ask("GET", flat)) == (404, "not_found")


def test_watches_and_their_events_are_bounded(files):
    files.run("mkdir d")
    watch = files.watch("d")
    # Their names pass the limit sooner than their number would.
    files.run("cd d; a=$(printf %0250d 1) b=$(printf %0250d 2); " + FLOOD)
    files.events_until(watch, "create last")
    assert files.ok("GET", watch, offset=0)["overflowed"]
    files.run("mkdir d/later")
    assert not files.ok("GET", watch, wait_s=30)["overflowed"]

    for _ in range(31):
        files.watch("d")
    assert refusal(files.ask("POST", "watches", path="d")) == (429, "limit_reached")
    files.ok("DELETE", watch)
    files.watch("d")


FLOOD = "exec 3>$a 4>$b; for _ in {1..2500}; do echo >&3; echo >&4; done; mkdir last"


def test_the_routes_are_for_the_tenant_its_tools_and_the_users_of_its_policy(
    served, files, acme, globex
):
    def with_tools(*tools):
        return Files(served.rest(files.ok("POST", "tokens", tools=tools)["token"]), files.machine)

    reader, writer = with_tools("read_file"), with_tools("write_file")
    stranger, watch = Files(globex, files.machine), files.watch(".")
    sibling = Files(served.rest(acme.ok("POST", f"{acme.create()}/tokens")["token"]), files.machine)
    calls = [
        (writer, "PUT", "directory", {"path": "d"}),
        (reader, "GET", "directory", {"path": "d"}),
        (reader, "GET", "path", {"path": "d"}),
        (reader, "POST", "watches", {"path": "d"}),
        (writer, "POST", "move", {"source": "d", "destination": "e"}),
        (writer, "DELETE", "path", {"path": "e"}),
        (reader, "GET", watch, {}),
        (reader, "DELETE", watch, {}),
    ]
    set_policy(served.sandbox, "acme", "allow_root = false")
    for allowed, method, route, arguments in calls:
        other = writer if allowed is reader else reader
        assert refusal(other.ask(method, route, **arguments)) == (403, "policy_denied")
        for outsider in (stranger, sibling):
            assert refusal(outsider.ask(method, route, **arguments)) == (404, "not_found")
        if arguments:
            assert refusal(allowed.ask(method, route, **arguments, user="root"))[0] == 403
            too_long = dict.fromkeys(arguments, "x" * 5000)
            assert refusal(allowed.ask(method, route, **too_long)) == (400, "invalid_argument")
        allowed.ok(method, route, **arguments)
