import json
from types import SimpleNamespace

import anyio
import pytest

from policies.output import Mask
from sandbox_core.api.files import EditFile, ReadFile, WriteFile
from sandbox_core.api.jobs import Exec, ReadJob
from sandbox_core.api.machines import CreateMachine, DestroyMachine
from sandbox_core.api.trees import BeginCopy
from sandbox_core.audit import auditor as auditor_module
from sandbox_core.audit import trail as trail_module
from sandbox_core.audit.auditor import Auditor
from sandbox_core.audit.log import AuditLog
from sandbox_core.audit.redaction import arguments_of, redacted
from sandbox_core.audit.trail import Trail
from sandbox_core.errors import FirecellError
from sandbox_core.rpc.client import SocketHost

pytestmark = pytest.mark.anyio

KEY = "k3y" * 12


@pytest.fixture
def auditor(tmp_path):
    return Auditor(AuditLog(tmp_path / "audit"), mib_per_day=lambda tenant: 1)


async def written(auditor):
    assert await auditor.flush()
    return [json.loads(line) for line, _ in auditor.log.read()]


def trail_of(auditor):
    return Trail(auditor, SimpleNamespace(tenant="acme", name="m", id="1"), list)


@pytest.mark.parametrize(
    ("request_", "kept"),
    [
        (WriteFile(machine="m", path="a", text=KEY), {"path": "a", "text_length": 36}),
        (
            EditFile(machine="m", path="a", old="b", new=KEY),
            {"path": "a", "old_length": 1, "new_length": 36},
        ),
        (
            Exec(machine="m", command="c", env={"A": KEY}, stdin=KEY, timeout_s=3, user="root"),
            {
                "env_length": 1,
                "env_names": ["A"],
                "stdin_length": 36,
                "timeout_s": 3,
                "user": "root",
            },
        ),
    ],
)
def test_contents_are_recorded_only_by_their_size(request_, kept):
    assert arguments_of(request_) == kept


@pytest.mark.parametrize(
    "command",
    [
        "curl -H 'Authorization: Bearer {}' example.com",
        "curl -H 'authorization: Basic {}' example.com",
        "git clone https://me:{}@example.com/repo",
        "T=ghp_{}",
        "firecell token revoke fc_{}",
    ],
)
def test_a_key_that_was_typed_into_a_command_is_redacted(command):
    (shown,) = redacted({"command": command.format(KEY)}, None).values()
    assert KEY not in shown
    assert shown.startswith(command[:2])
    assert shown.endswith(command.partition("{}")[2])


@pytest.mark.parametrize(
    "command",
    ["A=authorization:bearer /tmp/a-program-to-run", "a://b:$(reboot)@c", "task-" + "a" * 30],
)
def test_redaction_hides_no_shell_syntax_or_plain_name(command):
    assert redacted({"command": command}, None) == {"command": command}


def test_a_secret_that_the_machine_was_given_is_masked_anywhere():
    assert redacted({"files": {"added": [f"/{KEY}"]}}, Mask([KEY])) == {
        "files": {"added": ["/" + "*" * 36]}
    }


def test_names_that_look_like_keys_are_kept():
    fields = dict.fromkeys(("tenant", "machine", "host"), "sk-" + "a" * 30)
    assert redacted(fields, Mask([KEY])) == fields


async def test_a_tenant_that_has_used_its_budget_is_refused_and_no_other(auditor):
    for _ in range(12):
        auditor.check_room("acme")
        auditor.record("job_started", {"tenant": "acme", "command": " " * 99_000 + "; the end"})
    assert (await written(auditor))[0]["command"].endswith("; the end")
    with pytest.raises(FirecellError, match=r"limit_reached: .*audit_mib_per_day = 1"):
        auditor.check_room("acme")
    auditor.is_failing = True
    assert [auditor.can_keep_until_written(each) for each in ("acme", "globex")] == [False, True]
    auditor.check_room("globex")


async def test_records_wait_for_a_log_that_cannot_be_written_and_any_loss_is_counted(
    auditor, monkeypatch
):
    monkeypatch.setattr(auditor_module, "BACKLOG_KIB", 2)
    monkeypatch.setattr(auditor_module, "MAX_BACKLOG_KIB", 4)
    auditor.log.directory.write_text("in the way")
    room = []
    for number in range(7):
        auditor.record("call", {"tenant": "acme", "number": number})
        room.append(auditor.has_room("acme"))
    assert (room[:2], auditor.has_room("globex"), await auditor.flush()) == (
        [True, False],
        True,
        False,
    )
    auditor.log.directory.unlink()
    records = await written(auditor)
    assert [each.get("number") for each in records] == [0, 1, 2, 3, None]
    assert (records[-1]["event"], records[-1]["count"]) == ("records_lost", 3)
    assert auditor.has_room("acme")


@pytest.mark.slow
async def test_a_daemon_that_cannot_audit_refuses_all_but_clearing_up_and_reading(home):
    home.home.audit.write_text("in the way")
    host = SocketHost(home.home)

    async def refusal(request):
        with pytest.raises(FirecellError) as caught:
            await host.call("local", request)
        return caught.value.code

    destroy, create = DestroyMachine(machine="m"), CreateMachine(image="absent")
    assert await refusal(create) == "not_found"
    for _ in range(auditor_module.BACKLOG_KIB):
        await refusal(destroy)
    assert (await refusal(create), await refusal(destroy)) == ("not_ready", "not_found")
    copy = {"machine": "m", "user": "agent", "source": "a", "destination": "a", "via": "workspace"}
    assert await refusal(BeginCopy(tool="copy_in", **copy)) == "not_ready"
    for read in (
        ReadFile(machine="m", path="a"),
        ReadJob(machine="m", job="j"),
        BeginCopy(tool="copy_out", **copy),
    ):
        assert await refusal(read) == "not_found"
    home.home.audit.unlink()
    with anyio.fail_after(30):
        while await refusal(create) == "not_ready":  # noqa: ASYNC110
            await anyio.sleep(0.1)
    home.cli("daemon", "stop")
    assert '"operation":"copy_out"' in home.cli("audit", "--json").stdout.replace(" ", "")


async def test_repeated_decisions_are_counted_and_none_is_lost(auditor):
    trail = trail_of(auditor)
    for host in ("a.example.com", "b.example.com", "a.example.com", "a.example.com"):
        trail.egress(host, "allowed", method="GET")
    trail.flush_repeats()
    trail.flush_repeats()
    counts = [(each["host"][0], each.get("count", 1)) for each in await written(auditor)]
    assert counts == [("a", 1), ("b", 1), ("a", 2)]


async def test_a_machine_that_floods_the_log_is_slowed_and_no_other(auditor, monkeypatch):
    monkeypatch.setattr(trail_module, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    flooding, other = trail_of(auditor), trail_of(auditor)
    for number in range(600):
        flooding.egress(f"{number}.example.com", "denied")
    with anyio.fail_after(30):
        with anyio.move_on_after(0.05) as waited:
            await flooding.wait_for_room()
        await other.wait_for_room()
        clock.monotonic = lambda: 11
        await flooding.wait_for_room()
    assert waited.cancelled_caught
    assert len(await written(auditor)) == 600
