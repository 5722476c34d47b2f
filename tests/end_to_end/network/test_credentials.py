"""Credentials in real machines. The proxy's rules for them are in tests/sandbox_core/network."""

import base64
import mmap
import re
import secrets
import stat

import anyio
import pytest

from sandbox_core.system.files import extents
from tests.support.clock import scaled
from tests.support.engines import ABLE, DISK, MEMORY
from tests.support.homes import until
from tests.support.world import API, DOCS

pytestmark = pytest.mark.anyio

CURL = f'curl -sS -H "Authorization: Bearer $TOKEN" https://{API}/private'
WELCOME = "welcome " + "*" * 37 + " "
WITH_API = {"credentials": ["api"]}
IN_GUEST = {"credentials": ["database"]}


@pytest.fixture
def tokens(world):
    secret = world.sandbox.path.parent / "client-secret"
    secret.write_bytes(b"the-clients-own-secret\r\n")
    oauth = (
        'provider = "oauth2"\ntoken_url = "http://127.0.0.1/oauth/token"\nclient_id = "c"\n'
        f"client_secret = {{ from_file = '{secret}' }}\n"
    )
    revocable = f'{oauth}revocation_url = "http://127.0.0.1/oauth/revoke"\n'
    world.set_policy(
        more=f'[credentials.api]\n{revocable}env = "TOKEN"\nhosts = ["{API}"]\n'
        f'[credentials.database]\n{revocable}env = "PASSWORD"\ndelivery = "env"\n'
        f'[credentials.expiring]\n{oauth}env = "PASSWORD"\ndelivery = "env"\n'
        f"[credentials.fixed]\nprovider = \"static\"\nfrom_file = '{secret}'\n"
        f'env = "FIXED"\nhosts = ["{DOCS}"]\n'
    )
    return world.servers.tokens


@pytest.fixture
async def machine(tools, tokens):
    return await tools.create(egress=[API])


def keys_seen(world):
    return [
        seen.headers.get("Authorization") for seen in world.servers.requests if seen.host == API
    ]


def files_with(text, directory):
    """Of every file that the daemon or a guest can have written."""
    found = set()
    for path in directory.rglob("*"):
        is_read_only = path.name in ABLE.layout.boot
        if path.is_file() and path.stat().st_size and not is_read_only:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if any(data.find(text.encode(), *span) >= 0 for span in extents(file.fileno())):
                    found.add(path)
    return found


async def hold(machine, **arguments):
    """A job that stays, and the value that it was given."""
    command = "echo $TOKEN$PASSWORD | rev > draft; mv draft held; sleep 600"
    job = (await machine.exec(command, wait_s=0, **arguments))["job"]
    held = await machine.run("until cat held 2>/dev/null; do sleep 0.05; done; rm held")
    return job, held.strip()[::-1]


async def is_refused(machine, placeholder):
    answer = await machine.run(CURL, env={"TOKEN": placeholder})
    assert answer == WELCOME or "its placeholder is dead" in answer
    return answer != WELCOME


@pytest.mark.lane
async def test_the_command_has_a_placeholder_that_dies_with_it(machine, world, tokens):
    result = await machine.exec(f'echo $TOKEN; {CURL} -d "{{$TOKEN}}"', **WITH_API)
    placeholder, answer = result["stdout"].splitlines()
    assert re.fullmatch(r"firecell_[0-9a-f]{32}", placeholder)
    assert answer == f"{WELCOME}{{{placeholder}}}"
    assert result["effects"]["credentials_used"] == ["api"]
    assert keys_seen(world) == [f"Bearer {token}" for token in tokens.issued]
    await until(lambda: not tokens.live())
    assert await is_refused(machine, placeholder)
    assert len(keys_seen(world)) == 1


async def test_a_cell_has_its_credentials_and_the_next_has_not(machine, tokens):
    code = f"import os, subprocess; kept = os.environ['TOKEN']; subprocess.getoutput({CURL!r})"
    result = await machine.call("run_code", code=code, **WITH_API)
    assert (result["result"], result["effects"]["credentials_used"]) == (repr(WELCOME), ["api"])
    after = await machine.call("run_code", code="print(kept, end=''); 'TOKEN' in os.environ")
    assert after["result"] == "False"
    assert await is_refused(machine, after["stdout"])

    code = "secret = os.environ['PASSWORD']; raise ValueError(secret)"
    failed = await machine.call("run_code", code=code, **IN_GUEST)
    later = await machine.call("run_code", code="secret")
    stored = await machine.call("read_job", job=failed["job"])
    assert (failed["error"]["value"], later["result"]) == ("«redacted»", "'«redacted»'")
    assert tokens.issued[1] not in str([failed, later, stored])


async def test_what_a_command_leaves_running_has_no_credential_and_shows_no_secret(machine, tokens):
    async def before_and_after(command, **arguments):
        first = await machine.exec(
            f"{command}; (read < go; {command}; echo > done; sleep 300) &", **arguments
        )
        assert "They have lost its credentials" in first["notes"][-1]
        assert ("read_job shows" in first["notes"][-1]) == (command == CURL)
        await until(lambda: not tokens.live())
        await machine.run("echo > go; read < done")
        return first["stdout"], (await machine.call("read_job", job=first["job"]))["stdout"]

    await machine.run("mkfifo go done")
    first, later = await before_and_after(CURL, **WITH_API)
    assert (first, later.count(WELCOME), "its placeholder is dead" in later) == (WELCOME, 1, True)
    _, later = await before_and_after("echo $PASSWORD", **IN_GUEST)
    assert (later.count("\n"), tokens.issued[1] in later) == (1, False)


async def test_what_cannot_be_leased_is_an_error_and_the_command_does_not_run(machine, tokens):
    offered = (await machine.tools.call("list_machines"))["credentials"]
    assert offered[0] == {"name": "api", "hosts": [API], "env": ["TOKEN"], "delivery": "proxy"}
    error = await machine.error("exec", command="touch ran", credentials=["api", "github"])
    assert error.startswith("policy_denied")
    assert "api, database" in error
    assert "Both" in await machine.error(
        "exec", command="touch ran", env={"TOKEN": "x"}, **WITH_API
    )
    tokens.can_mint = False
    error = await machine.error("exec", command="touch ran", credentials=["fixed", "api"])
    assert error.startswith("credential_failed")
    result = await machine.exec("ls", credentials=["fixed"])
    assert (result["stdout"], result["effects"]) == ("", {})
    assert "opens no egress" in result["notes"][0]


async def test_a_named_shell_keeps_nothing_that_was_leased(machine):
    await machine.run("export TOKEN=own", shell="s")
    await machine.run('export COPY="Bearer $TOKEN" KEPT=yes', shell="s", **WITH_API)
    assert await machine.run("echo $TOKEN $COPY $KEPT $GIT_CONFIG_COUNT", shell="s") == "own yes\n"


@pytest.mark.slow
async def test_git_clones_and_pushes_with_no_flags(machine, world, tokens):
    tokens.git("init", "--bare", "--initial-branch=main", "project.git")
    clone = f"git clone -q https://{API}/git/project.git"
    assert (await machine.exec(clone))["exit_code"] == 128
    # Large enough to be sent in chunks, with so many branches that a fetch is gzipped.
    work = "head -c 2M /dev/urandom > big && git add big && git commit -qm Big"
    branches = "for n in $(seq 30); do git commit -qm $n --allow-empty; git branch b$n; done"
    push = f"{clone} && cd project && {work} && {branches} && git push -q --all"
    await machine.run(push, wait_s=300, **WITH_API)
    assert tokens.git("-C", "project.git", "cat-file", "-s", "main:big") == b"2097152\n"
    await machine.run(f"{clone} again && cmp again/big project/big", **WITH_API)
    assert "gzip" in {seen.headers.get("Content-Encoding") for seen in world.servers.requests}
    assert (await machine.exec("grep -r firecell_ project again"))["exit_code"] == 1


@pytest.mark.slow
async def test_the_secret_is_in_no_memory_disk_snapshot_or_file_of_the_daemon(
    machine, world, tokens
):
    marker = secrets.token_hex(16)
    await machine.call("set_egress", allow=[API, DOCS])
    command = (
        f'env > kept; {CURL} >> kept; curl -sS -u "token:$FIXED" https://{DOCS}/; tail -n1 kept'
    )
    assert WELCOME in await machine.run(command, credentials=["api", "fixed"])
    await machine.run(f"echo {marker} | tee /dev/shm/planted > planted")
    await machine.call("save_snapshot", name="after")
    await machine.call("suspend_machine", hibernate=True)
    await until(lambda: not any(world.sandbox.home.leases.iterdir()))
    found = files_with(marker, world.sandbox.home.bundles)
    planted = {(path.parent, path.name.rstrip(".0123456789")) for path in found}  # In any layer.
    assert sorted(name for _, name in planted) == sorted([MEMORY, DISK] * 2)
    login = base64.b64encode(b"token:the-clients-own-secret").decode()
    assert f"Basic {login}" in [
        seen.headers.get("Authorization") for seen in world.servers.requests
    ]
    for secret in (*tokens.issued, "the-clients-own-secret", login):
        assert files_with(secret, world.sandbox.path) == set()
    await machine.tools.call("delete_saved_state", name="after")


@pytest.mark.slow
async def test_a_placeholder_is_dead_in_every_copy_and_every_other_machine(machine, tools, world):
    job, placeholder = await hold(machine, **WITH_API)
    await machine.call("checkpoint", name="during")
    await machine.call("save_snapshot", name="during")
    child = await machine.fork()
    heir = await tools.create(from_snapshot="during", egress=[API])
    for other in (child, heir, await tools.create(egress=[API])):
        assert await is_refused(other, placeholder)
    assert keys_seen(world) == []
    assert "credentials are dead" in (await child.call("read_job", job=job, wait_s=0))["notes"][0]
    assert not await is_refused(machine, placeholder)
    await machine.call("restore_checkpoint", name="during")
    assert (await machine.call("read_job", job=job, wait_s=0))["status"] == "running"
    assert await is_refused(machine, placeholder)
    await tools.call("delete_saved_state", name="during")


@pytest.mark.slow
async def test_every_way_of_ending_revokes(machine, tokens):
    async def assert_revoked(count):
        await until(lambda: (len(tokens.issued), tokens.live()) == (count, []))

    assert (await machine.exec("sleep 600", timeout_s=0.2, **WITH_API))["status"] == "timed_out"
    await assert_revoked(1)
    assert await machine.run(CURL, rollback="always", **WITH_API) == WELCOME
    await assert_revoked(2)
    job, _ = await hold(machine, **WITH_API)
    assert tokens.live()
    await machine.call("send_to_job", job=job, signal="KILL")
    await assert_revoked(3)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: machine.exec("sleep 600", **WITH_API))
        await until(tokens.live)
        tasks.cancel_scope.cancel()
    await assert_revoked(4)
    await hold(machine, **WITH_API)
    await machine.call("destroy_machine")
    await assert_revoked(5)


@pytest.mark.slow
async def test_a_secret_of_two_seconds_serves_a_command_of_ten(machine, tokens):
    tokens.lifetime_s = scaled(2)
    answers = await machine.run(f"while ((SECONDS < 10)); do {CURL}; echo; done", **WITH_API)
    assert set(answers.splitlines()) == {WELCOME}
    assert len(tokens.issued) > 1


@pytest.mark.slow
async def test_a_daemon_that_crashed_revokes_when_it_returns(machine, world, tokens):
    _, placeholder = await hold(machine, **WITH_API)
    job = (await machine.exec("echo $PASSWORD; touch said; sleep 600", wait_s=0, **IN_GUEST))["job"]
    await machine.run("until [ -e said ]; do sleep 0.05; done")
    leases = world.sandbox.home.leases
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (leases, *leases.iterdir())]
    assert modes == [0o700, 0o600, 0o600]
    world.sandbox.kill_daemon()
    assert len(tokens.live()) == 2
    assert await is_refused(machine, placeholder)
    await until(lambda: not tokens.live() and not any(leases.iterdir()))
    result = await machine.call("send_to_job", job=job, signal="KILL")
    assert tokens.issued[1] not in str(result)
    assert "withheld" in str(result["notes"])

    await hold(machine, **WITH_API)
    world.sandbox.cli("daemon", "stop")
    assert tokens.live() == []


@pytest.mark.slow
async def test_a_secret_in_the_environment_is_redacted_and_stops_copies(machine, world, tokens):
    command = 'echo $PASSWORD | tee file; touch "$PASSWORD"; bash -c "sleep 9; : $PASSWORD" &'
    first = await machine.exec(command, **IN_GUEST)
    assert first["stdout"] == "\xabredacted\xbb\n"
    assert first["effects"]["credentials_used"] == ["database"]
    shown = [
        first,
        await machine.call("read_job", job=first["job"]),
        await machine.call("read_file", path="file"),
        await machine.call("read_file", path="file", offset_bytes=7),
        await machine.call("diff_machine", path="."),
        await machine.exec("cat file; ls"),
    ]
    assert tokens.issued[0][7:] not in str(shown)
    holders = files_with(tokens.issued[0], world.sandbox.path)
    assert all(world.sandbox.home.bundles in path.parents for path in holders)
    await machine.call("checkpoint", name="once-it-is-dead")

    job, password = await hold(machine, **IN_GUEST)
    assert tokens.live() == [password]
    for _ in range(33):  # More than are remembered once they are dead.
        await machine.run("true", **IN_GUEST)
    assert password not in await machine.run(f"echo {password[::-1]} | rev")
    tokens.can_revoke = False
    for _ in ("while the job runs", "and while it cannot be revoked"):
        for tool in ("fork_before_risky_op", "checkpoint", "save_snapshot"):
            assert "memory holds the secret" in await machine.error(tool, name="copy")
        await machine.call("send_to_job", job=job, signal="KILL")
    tokens.can_revoke = True
    await until(lambda: not any(world.sandbox.home.leases.iterdir()))
    await machine.fork()

    await machine.run("true", credentials=["expiring"])
    assert "until it expires" in await machine.error("checkpoint", name="copy")
    world.sandbox.kill_daemon()
    assert "until it expires" in await machine.error("checkpoint", name="copy")
    for lease in world.sandbox.home.leases.iterdir():
        assert tokens.issued[-1] not in lease.read_text()
        lease.unlink()
