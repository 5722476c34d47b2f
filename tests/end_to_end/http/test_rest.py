"""The REST routes, and copies as streams."""

import hashlib
import io
import os
import random
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.hosted import audit, eventually, path_of, refusal
from tests.support.projects import Project


def archive(files, mode="w"):
    """`files` has bytes for a file, and text for a link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size, member.mode = len(content), 0o755 if name.endswith(".sh") else 0o644
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def contents(packed):
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        return {m.name: m.linkname or tar.extractfile(m).read() for m in tar if not m.isdir()}


def test_the_main_job(acme):
    created = acme.post("/v1/machines", json={"name": "one", "memory_mib": 256, "disk_gib": 1})
    assert (created.status_code, created.json()["state"]) == (201, "running")
    one = "/v1/machines/one"
    acme.ok("PUT", f"{one}/text", path="a", text="first\n")
    acme.ok("POST", f"{one}/checkpoints", name="early")
    acme.ok("PATCH", f"{one}/text", path="a", old="first", new="second")
    assert acme.ok("GET", f"{one}/diff?since=early")["files"]["modified"] == ["/home/agent/a"]
    acme.ok("POST", f"{one}/checkpoints/early/restore")
    assert acme.ok("GET", f"{one}/text?path=a&max_lines=1")["text"] == "first\n"
    acme.ok("DELETE", f"{one}/checkpoints/early")
    job = acme.ok("POST", f"{one}/exec", command="echo up; sleep 600", wait_s=0)["job"]
    assert acme.ok("GET", one)["jobs"][0]["job"] == job
    acme.ok("POST", f"{one}/jobs/{job}", signal="KILL")
    assert acme.ok("GET", f"{one}/jobs/{job}")["status"] == "killed"
    assert acme.ok("PUT", f"{one}/egress", allow=["@github"])["egress"] == ["@github"]
    assert acme.ok("POST", f"{one}/suspend")["state"] == "paused"
    assert refusal(acme.post("/v1/machines", json={"name": "one"})) == (409, "already_exists")
    acme.ok("DELETE", one)
    assert refusal(acme.get(one)) == (404, "not_found")


@pytest.mark.slow
def test_hanging_up_kills_the_command(served, acme):
    machine = acme.create()
    with pytest.raises(httpx2.ReadTimeout):
        acme.post(f"{machine}/exec", json={"command": "sleep 601"}, timeout=1)
    (started,) = eventually(lambda: audit(served.sandbox, command="sleep 601"))
    assert acme.ok("GET", f"{machine}/jobs/{started['job']}")["status"] == "killed"


@pytest.mark.slow
def test_a_file_streams_in_and_out_exactly(served, acme):
    machine, data = acme.create(), random.Random(1).randbytes(5 * 2**20 + 1)
    chunks = (data[start : start + 70_000] for start in range(0, len(data), 70_000))
    sent = acme.put(f"{machine}/file?path=new/big", content=chunks)
    assert sent.json()["size_bytes"] == len(data)
    assert acme.run(machine, "sha256sum < new/big").startswith(hashlib.sha256(data).hexdigest())
    got = acme.get(f"{machine}/file?path=new/big")
    assert got.content == data
    assert got.headers["Content-Type"] == "application/octet-stream"
    assert "sandbox" in got.headers["Content-Security-Policy"]
    name = machine.rpartition("/")[2]
    ended = {"machine": name, "event": "copy_ended", "outcome": "ok", "size_bytes": len(data)}
    eventually(lambda: len(audit(served.sandbox, **ended)) == 2)
    acme.run(machine, "chmod 600 new/big")
    acme.put(f"{machine}/file?path=/home/agent/new/big&user=root", content=b"small")
    assert acme.run(machine, "stat -c '%a %U %s' new/big") == "600 agent 5\n"
    assert acme.put(f"{machine}/file?path=empty").json()["size_bytes"] == 0
    assert acme.get(f"{machine}/file?path=empty").content == b""
    assert refusal(acme.get(f"{machine}/file?path=absent")) == (404, "not_found")
    assert refusal(acme.get(f"{machine}/file?path=/etc/shadow")) == (400, "invalid_argument")
    assert b"root:" in acme.get(f"{machine}/file?path=/etc/shadow&user=root").content
    assert refusal(acme.put(f"{machine}/file?path=new", content=b"a")) == (400, "invalid_argument")


@pytest.mark.slow
def test_an_upload_that_breaks_off_leaves_the_old_file_and_nothing_else(served, acme):
    machine = acme.create()
    acme.put(f"{machine}/file?path=d/kept", content=b"old")
    client = served.connect()
    client.sendall(
        f"PUT {machine}/file?path=d/kept HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {acme.token}\r\nContent-Length: {2**23}\r\n\r\n".encode()
        + bytes(2**22)
    )
    eventually(lambda: len(acme.run(machine, "ls -A d").split()) == 2)
    client.close()
    eventually(lambda: acme.run(machine, "ls -A d; cat d/kept") == "kept\nold")


def test_a_tree_goes_in_and_its_changes_come_out_by_single_use_urls(served, acme):
    machine, nobody = acme.create(), served.rest()
    files = {"a": b"0", "same": b"0", "gone": b"0", "bin/run.sh": b"echo ran", "link": "a"}
    offer = acme.ok("POST", f"{machine}/copy-in", source="/etc", destination="work")
    url = path_of(offer["transfer_url"])
    assert (offer["transfer_url"], offer["files"]) == (served.url + url, 0)
    assert refusal(nobody.get(url)) == (404, "not_found")
    copied = nobody.put(url, content=archive(files | {".env": b"A=1"}, "w:gz")).json()
    assert (copied["files"], copied["skipped"]) == (5, [".env (secret)"])
    assert refusal(nobody.put(url, content=archive(files))) == (404, "not_found")
    # Nothing came from the server's own /etc.
    assert acme.run(machine, "ls -A work; work/bin/run.sh") == "a\nbin\ngone\nlink\nsame\nran\n"

    acme.run(machine, "cd work; printf 1 >a; printf 1 >new; rm gone; ln -s /etc out; touch .envrc")
    target = served.sandbox.path.parent / "never-written"
    offer = acme.ok(
        "POST", f"{machine}/copy-out", source="work", destination=str(target), changed_only=True
    )
    assert (offer["files"], offer["deleted"]) == (2, ["gone"])
    assert offer["skipped"] == [".envrc (protected)", "out (unsafe link)"]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(nobody.get, [offer["transfer_url"]] * 4))
    answers.sort(key=lambda answer: answer.status_code)
    assert [answer.status_code for answer in answers] == [200, 404, 404, 404]
    assert contents(answers[0].content) == {"a": b"1", "new": b"1"}
    assert not target.exists()
    assert not any(url.rpartition("/")[2] in line for line in served.log)


def test_a_checkouts_work_comes_out_as_a_bundle_by_the_command_in_its_note(served, acme, tmp_path):
    machine, here, nobody = acme.create(), Project(None, tmp_path), served.rest()
    here.on_host("git init -q -b main origin; cd origin; seq 9 >a; git add a; git commit -qm one")
    here.on_host("git clone -q origin app; tar -C app -cf app.tar .")
    url = acme.ok("POST", f"{machine}/copy-in", destination="app")["transfer_url"]
    assert nobody.put(url, content=(tmp_path / "app.tar").read_bytes()).status_code == 200
    for branch in ("topic", "a; id"):  # There is no work yet, and that is no name.
        answer = acme.post(f"{machine}/copy-out", json={"source": "app", "branch": branch})
        assert refusal(answer)[1] == "invalid_argument"

    acme.run(machine, "cd app; git mv a b; git commit -qm two; touch .envrc")
    offer = acme.ok("POST", f"{machine}/copy-out", source="app", branch="topic")
    assert (offer["branch"], len(offer["commits"]), offer["protected"]) == ("topic", 2, [".envrc"])
    command = offer["notes"][0].partition(": ")[2].replace("TRANSFER_URL", offer["transfer_url"])
    listing = here.on_host(f"cd app; {command}; git fsck; git ls-tree --name-only topic")
    assert listing.split() == [".envrc", "b"]

    tree = "$(printf '040000 tree %s\\t.git\\n' $(git rev-parse HEAD:) | git mktree)"
    acme.run(machine, f"cd app; git update-ref HEAD $(git commit-tree -p HEAD -m bad {tree})")
    offer = acme.ok("POST", f"{machine}/copy-out", source="app", branch="topic")
    assert refusal(nobody.get(offer["transfer_url"])) == (403, "policy_denied")


@pytest.mark.slow
def test_the_commands_in_the_notes_copy_a_tree_there_and_back(acme, tmp_path):
    machine, there, back = acme.create(), tmp_path / "there", tmp_path / "back"
    (there / ("long" * 40) / "empty").mkdir(parents=True)
    (there / ("long" * 40) / "größe").write_bytes(random.Random(2).randbytes(2**21))
    (there / "link").symlink_to("long" * 40)
    back.mkdir()
    for route, arguments, directory in (
        ("copy-in", {"destination": "w"}, "DIRECTORY"),
        ("copy-out", {"source": "w"}, "NEW_DIRECTORY"),
    ):
        offer = acme.ok("POST", f"{machine}/{route}", **arguments)
        command = offer["notes"][0].partition(": ")[2].replace("TRANSFER_URL", '"$1"')
        command = command.replace(directory, '"$2"')
        place = there if route == "copy-in" else back
        subprocess.run(
            ["bash", "-o", "pipefail", "-c", command, "-", offer["transfer_url"], place],
            check=True,
            env={**os.environ, "no_proxy": "*"},
        )
    subprocess.run(["diff", "-r", "--no-dereference", there, back], check=True)


@pytest.mark.slow
def test_a_transfer_url_dies_with_its_token_and_with_its_machine(served, acme):
    machine, nobody = acme.create("first"), served.rest()
    narrow = acme.ok("POST", f"{machine}/tokens")

    def offer(client):
        return client.ok("POST", f"{machine}/copy-in", destination="w")["transfer_url"]

    urls = [offer(served.rest(narrow["token"])), offer(acme), offer(acme)]
    acme.ok("DELETE", f"/v1/tokens/{narrow['id']}")
    assert nobody.put(urls[0], content=archive({"a": b""})).status_code == 401
    assert nobody.put(urls[1], content=archive({"a": b""})).status_code == 200
    acme.ok("DELETE", machine)
    acme.create("first")
    assert nobody.put(urls[2], content=archive({"a": b""})).status_code == 404
