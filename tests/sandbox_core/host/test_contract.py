"""What every `Host` does, on real guests.

These tests know a host only by `call` and by its policy files. They assume nothing about where a
machine runs, or about the order of a list.
"""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import anyio
import pytest

from sandbox_core.api.base import MODEL, Caller
from sandbox_core.api.daemon import IdentifyMachine, RemoveTenant
from sandbox_core.api.files import EditFile, ReadFile, WriteFile
from sandbox_core.api.jobs import Exec, ReadJob, SendToJob
from sandbox_core.api.machines import (
    CreateMachine,
    CreateService,
    DestroyMachine,
    ExtendMachine,
    GetMachine,
    ListMachines,
)
from sandbox_core.api.networks import ExposePort, SetEgress, SetNetworks
from sandbox_core.api.reports import GetOverview, GetTimeline, GetUsage, ListUsage
from sandbox_core.api.saving import (
    Checkpoint,
    DeleteSavedState,
    DiffMachine,
    Fork,
    ListSnapshots,
    RestoreCheckpoint,
    ResumeMachine,
    SaveSnapshot,
    SuspendMachine,
)
from sandbox_core.api.trees import BeginCopy, EndCopy, GetFiles, Part, PutFiles, Span
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import ApprovalNeededError, FirecellError
from tests.support.clock import scaled
from tests.support.world import get, start_server

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

# Each tenant and size costs a boot, so there is one of each.
SIZE = {"memory_mib": 256, "disk_gib": 1}
OPERATOR = Caller(operator=True)
API, DOCS, BEYOND = "api.example.test", "docs.example.test", "beyond.example.test"
TABLES = f"""
[egress]
allow = ["{API}", "{DOCS}"]
ask = true
[ingress]
allow = true
[networks]
allow = ["data"]
"""


def new(name=None, **arguments):
    return CreateMachine(name=name, **SIZE | arguments)


class Tenant:
    def __init__(self, site, name):
        self._site = site
        self.name = name

    def set_policy(self, limits="", tables=TABLES):
        self._site.sandbox.set_policy(limits, tables, tenant=self.name)

    async def call(self, request, caller=MODEL, progress=ignore_progress):
        return await self._site.host.call(self.name, request, progress, caller)

    async def attempt(self, request, caller=MODEL):
        """The result, or the error."""
        try:
            return await self.call(request, caller)
        except FirecellError as error:
            return error

    async def refused(self, code, request, caller=MODEL):
        with pytest.raises(FirecellError) as caught:
            await self.call(request, caller)
        assert caught.value.code == code, caught.value
        return caught.value

    async def at_once(self, *requests):
        """The results of those that succeed, and the codes of those that do not."""
        results, codes = [], []

        async def send(request):
            if isinstance(outcome := await self.attempt(request), FirecellError):
                codes.append(outcome.code)
            else:
                results.append(outcome)

        async with anyio.create_task_group() as tasks:
            for request in requests:
                tasks.start_soon(send, request)
        return results, codes

    async def create(self, *names):
        for name in names:
            await self.call(new(name))

    async def run(self, machine, command, caller=MODEL, **arguments):
        result = await self.call(Exec(machine=machine, command=command, **arguments), caller)
        assert (result.status, result.exit_code) == ("exited", 0), result
        return result.stdout

    async def get(self, machine, caller=MODEL):
        return await self.call(GetMachine(machine=machine), caller)

    async def id_of(self, machine):
        return (await self.call(IdentifyMachine(machine=machine))).machine_id

    async def names(self, caller=MODEL):
        return sorted(each.machine for each in (await self.call(ListMachines(), caller)).machines)

    async def clear(self):
        listing = await self.call(ListMachines(), OPERATOR)
        for each in listing.machines:
            await self.call(DestroyMachine(machine=each.machine), OPERATOR)
        for name in listing.snapshots:
            await self.call(DeleteSavedState(name=name))


@pytest.fixture
async def tenant(site):
    tenant = Tenant(site, "acme")
    tenant.set_policy()
    yield tenant
    tenant.set_policy()
    await tenant.clear()


@pytest.fixture
def stranger(site):
    stranger = Tenant(site, "stranger")
    stranger.set_policy()
    return stranger


async def eventually(condition):
    with anyio.fail_after(30):
        while not (result := await condition()):  # noqa: ASYNC110
            await anyio.sleep(0.05)
    return result


def is_from_now(moment, seconds):
    return abs(moment - datetime.now(UTC) - timedelta(seconds=seconds)).total_seconds() < scaled(60)


async def visit(url):
    parts = urlsplit(url)
    with anyio.fail_after(30):
        async with await anyio.connect_tcp("127.0.0.1", parts.port) as stream:
            await stream.send(f"GET / HTTP/1.0\r\nHost: {parts.netloc}\r\n\r\n".encode())
            answer = b"".join([chunk async for chunk in stream])
    head, _, body = answer.decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


async def test_a_machine_is_created_used_listed_and_destroyed(tenant):
    made = await tenant.call(new("one", egress=[API], lifetime_s=3600))
    assert (made.machine, made.state, made.image) == ("one", "running", "base")
    assert (made.vcpus, made.memory_mib, made.disk_gib) == (1, 256, 1)
    assert (made.backend, made.boundary) in {
        ("qemu", "emulated"),
        ("gvisor", "gvisor"),
        ("firecracker", "kvm"),
    }
    assert (made.egress, made.egress_ceiling, made.persistent) == ([API], None, False)
    assert is_from_now(made.expires_at, 3600)

    command = "echo $HOSTNAME $WORD; cat >&2; touch made; exit 3"
    done = await tenant.call(Exec(machine="one", command=command, env={"WORD": "hi"}, stdin="in"))
    assert (done.status, done.exit_code, done.rolled_back) == ("exited", 3, False)
    assert (done.stdout, done.stderr) == ("one hi\n", "in")
    assert (done.next_stdout_offset, done.next_stderr_offset) == (7, 2)
    assert done.effects.files.added == ["/home/agent/made"]

    listing, got = await tenant.call(ListMachines()), await tenant.get("one")
    assert listing.machines == [got]
    assert made.model_dump().items() <= got.model_dump().items()
    assert (got.jobs, got.checkpoints, got.parent, got.service) == ([], [], None, False)
    assert "base" in listing.images
    assert (listing.egress_ceiling, listing.networks) == ([API, DOCS], ["data"])

    assert (await tenant.call(DestroyMachine(machine="one"))).machine == "one"
    assert await tenant.names() == []
    await tenant.refused("not_found", DestroyMachine(machine="one"))


async def test_machines_without_a_name_each_get_their_own(tenant):
    made, codes = await tenant.at_once(new(), new(), new())
    assert codes == []
    assert await tenant.names() == sorted({each.machine for each in made})
    for each in made:
        assert re.fullmatch(r"cell-[0-9a-f]{6}", each.machine)
        assert await tenant.run(each.machine, "echo $HOSTNAME") == f"{each.machine}\n"


async def test_a_name_is_taken_until_its_machine_is_destroyed(tenant):
    await tenant.create("one")
    first = await tenant.id_of("one")
    assert "`one`" in (await tenant.refused("already_exists", new("one"))).message
    await tenant.call(DestroyMachine(machine="one"))
    await tenant.create("one")
    assert await tenant.id_of("one") != first


async def test_one_of_two_concurrent_creates_gets_the_name(tenant):
    made, codes = await tenant.at_once(new("one"), new("one"))
    assert (len(made), codes) == (1, ["already_exists"])
    assert await tenant.names() == ["one"]


async def test_a_missing_machine_is_answered_with_all_the_others(tenant):
    await tenant.create("ash", "birch", "cedar")
    for request in (GetMachine(machine="oak"), Exec(machine="oak", command="true")):
        message = (await tenant.refused("not_found", request)).message
        assert all(name in message for name in ("`oak`", "ash", "birch", "cedar")), message
    assert (await tenant.get("ash")).machine == "ash"


async def test_a_bad_tenant_name_is_refused(site, tenant):
    for name in ("", "Acme", "../acme"):
        await Tenant(site, name).refused("invalid_argument", ListMachines())
    assert await tenant.names() == []


async def test_another_tenant_sees_nothing(tenant, stranger):
    await tenant.create("ash")
    await tenant.call(SaveSnapshot(machine="ash", name="ready"))
    listing = await stranger.call(ListMachines(), OPERATOR)
    assert (listing.machines, listing.snapshots) == ([], [])
    assert (await stranger.call(GetOverview())).machines == []
    assert (await stranger.call(GetUsage())).now.machines == 0
    assert "ash" not in (await stranger.refused("not_found", GetMachine(machine="oak"))).message
    for request in (
        Exec(machine="ash", command="true"),
        Fork(machine="ash"),
        GetTimeline(machine="ash"),
        DestroyMachine(machine="ash"),
        new(from_snapshot="ready"),
        DeleteSavedState(name="ready"),
    ):
        await stranger.refused("not_found", request)
    assert (await tenant.call(ListMachines())).snapshots == ["ready"]
    await tenant.run("ash", "true")


async def test_a_repeated_create_makes_one_machine(tenant):
    request = new(request_id="create")
    made, codes = await tenant.at_once(request, request, request)
    (name,) = {each.machine for each in (*made, await tenant.call(request))}
    assert (codes, await tenant.names()) == ([], [name])
    await tenant.refused("invalid_argument", new("other", request_id="create"))

    await tenant.call(DestroyMachine(machine=name))
    await tenant.refused("not_found", request)
    await tenant.call(new("other", request_id="another create"))
    assert await tenant.names() == ["other"]


async def test_a_repeated_fork_makes_its_copies_once(tenant):
    await tenant.create("one", "two")
    request, copies = Fork(machine="one", count=2, request_id="fork"), ["one-fork-1", "one-fork-2"]
    made, codes = await tenant.at_once(request, request)
    assert codes == []
    assert [each.machines for each in (*made, await tenant.call(request))] == [copies] * 3
    for other in (
        Fork(machine="one", request_id="fork"),
        Fork(machine="two", count=2, request_id="fork"),
        new(request_id="fork"),
    ):
        await tenant.refused("invalid_argument", other)
    assert await tenant.names() == ["one", *copies, "two"]

    for name in copies:
        await tenant.call(DestroyMachine(machine=name))
    await tenant.refused("not_found", request)


async def test_a_repeated_exec_runs_once(tenant):
    await tenant.create("one")
    request = Exec(machine="one", command="echo ran >>runs; cat runs", request_id="exec")
    done, codes = await tenant.at_once(request, request, request)
    done.append(await tenant.call(request.model_copy(update={"wait_s": 5})))
    assert codes == []
    assert {(each.job, each.stdout) for each in done} == {(done[0].job, "ran\n")}
    await tenant.refused("invalid_argument", Exec(machine="one", command="ls", request_id="exec"))
    assert await tenant.run("one", request.command, request_id="again") == "ran\nran\n"

    await tenant.call(DestroyMachine(machine="one"))
    await tenant.refused("not_found", request)


async def test_a_job_outlasts_its_call(tenant):
    await tenant.create("one")
    command = "echo begun; until [ -e go ]; do sleep 0.05; done; echo ended"
    begun = await tenant.call(Exec(machine="one", command=command, wait_s=0))
    assert (begun.status, begun.exit_code) == ("running", None)
    assert [(j.job, j.command) for j in (await tenant.get("one")).jobs] == [(begun.job, command)]

    await tenant.call(WriteFile(machine="one", path="go", text=""))
    done = await tenant.call(ReadJob(machine="one", job=begun.job))
    assert (done.status, done.exit_code, done.stdout) == ("exited", 0, "begun\nended\n")
    rest = await tenant.call(ReadJob(machine="one", job=begun.job, stdout_offset=len("begun\n")))
    assert rest.stdout == "ended\n"
    assert (await tenant.get("one")).jobs == []
    await tenant.refused("not_found", ReadJob(machine="one", job="no-such-job"))


async def test_a_job_takes_input_and_signals(tenant):
    await tenant.create("one")
    command = "while read -r name; do echo hello $name; done"
    job = (await tenant.call(Exec(machine="one", command=command, interactive=True))).job
    reply = await tenant.call(SendToJob(machine="one", job=job, stdin="you\n"))
    assert reply.status == "running"
    assert "hello you" in reply.stdout
    await tenant.call(SendToJob(machine="one", job=job, signal="KILL"))
    assert (await tenant.call(ReadJob(machine="one", job=job))).status == "killed"


async def test_a_file_is_written_edited_and_read(tenant):
    await tenant.create("one")
    file = {"machine": "one", "path": "notes/a.txt"}
    await tenant.refused("not_found", ReadFile(**file))
    assert (await tenant.call(WriteFile(**file, text="é\nold\n"))).size_bytes == 7
    await tenant.refused("invalid_argument", EditFile(**file, old="\n", new=""))
    assert (await tenant.call(EditFile(**file, old="old", new="newer"))).size_bytes == 9
    read = await tenant.call(ReadFile(**file))
    assert (read.text, read.size_bytes, read.next_offset_bytes) == ("é\nnewer\n", 9, None)
    assert await tenant.run("one", "cat notes/a.txt") == read.text


async def test_the_steps_of_a_copy_carry_any_bytes_both_ways(tenant):
    await tenant.create("one")
    where, path = {"machine": "one", "user": "agent"}, "/home/agent/tree/bytes"
    data, half = bytes(range(256)) * 4096, 512 * 1024
    begin = BeginCopy(**where, tool="copy_in", source="bytes", destination=path, via="workspace")
    machine_id = (await tenant.call(begin)).machine_id
    assert machine_id == await tenant.id_of("one")
    for part in (
        Part(path=path, data=data[:half], last=False),
        Part(path=path, data=data[half:], offset_bytes=half),
    ):
        await tenant.call(PutFiles(**where, upload="0123456789abcdef", parts=[part]))
    got = await tenant.call(GetFiles(**where, spans=[Span(path=path, length_bytes=len(data))]))
    assert [(p.data, p.size_bytes, p.problem) for p in got.pieces] == [(data, len(data), None)]

    await tenant.call(DestroyMachine(machine="one"))
    await tenant.call(
        EndCopy(machine="one", machine_id=machine_id, outcome="ok", size_bytes=len(data))
    )
    await tenant.refused("not_found", begin)


async def test_a_fork_begins_as_its_parent_and_goes_its_own_way(tenant):
    parent = await tenant.call(new("one", egress=[API]))
    await tenant.run("one", "echo shared >file")
    forks = await tenant.call(Fork(machine="one", name="copy"))
    assert (forks.machines, forks.parent) == (["copy"], "one")
    copy = await tenant.get("copy")
    assert (copy.parent, copy.egress, copy.expires_at) == ("one", [API], parent.expires_at)

    append = "echo $HOSTNAME >>file; cat file"
    assert await tenant.run("copy", append) == "shared\ncopy\n"
    assert await tenant.run("one", append) == "shared\none\n"
    await tenant.call(DestroyMachine(machine="one"))
    assert await tenant.run("copy", "cat file") == "shared\ncopy\n"


async def test_forks_pass_over_taken_names_unless_they_were_asked_for(tenant):
    await tenant.create("one", "one-fork-1", "try-2")
    await tenant.refused("already_exists", Fork(machine="one", name="try-2"))
    await tenant.refused("already_exists", Fork(machine="one", name="try", count=2))
    assert await tenant.names() == ["one", "one-fork-1", "try-2"]
    assert (await tenant.call(Fork(machine="one"))).machines == ["one-fork-2"]
    assert (await tenant.call(Fork(machine="one", name="go", count=2))).machines == ["go-1", "go-2"]


async def test_a_checkpoint_is_compared_restored_and_deleted(tenant):
    await tenant.create("one")
    good = {"machine": "one", "name": "good"}
    await tenant.run("one", "echo before >kept; touch lost")
    assert (await tenant.call(Checkpoint(**good))).name == "good"
    await tenant.refused("already_exists", Checkpoint(**good))
    assert (await tenant.get("one")).checkpoints == ["good"]

    await tenant.run("one", "echo after >kept; rm lost; touch new")
    files = (await tenant.call(DiffMachine(machine="one", since="good"))).files
    assert [files.added, files.modified, files.deleted] == [
        [f"/home/agent/{name}"] for name in ("new", "kept", "lost")
    ]
    diff = await tenant.call(DiffMachine(machine="one", since="good", path="kept"))
    assert "-before\n+after\n" in diff.patch

    await tenant.call(RestoreCheckpoint(**good))
    assert await tenant.run("one", "cat kept lost && test ! -e new") == "before\n"
    await tenant.call(DeleteSavedState(**good))
    assert (await tenant.get("one")).checkpoints == []
    await tenant.refused("not_found", RestoreCheckpoint(**good))


async def test_snapshots_share_their_names_across_machines(tenant):
    await tenant.create("one", "two")
    await tenant.call(SaveSnapshot(machine="one", name="first"))
    await tenant.refused("already_exists", SaveSnapshot(machine="two", name="first"))
    saved, codes = await tenant.at_once(
        *(SaveSnapshot(machine=machine, name="second") for machine in ("one", "two"))
    )
    assert ([each.name for each in saved], codes) == (["second"], ["already_exists"])

    assert sorted((await tenant.call(ListMachines())).snapshots) == ["first", "second"]
    snapshots = (await tenant.call(ListSnapshots())).snapshots
    assert sorted(each.name for each in snapshots) == ["first", "second"]
    for each in snapshots:
        assert (each.image, each.vcpus, each.memory_mib, each.disk_gib) == ("base", 1, 256, 1)
        assert each.size_bytes > 0
        assert is_from_now(each.created_at, 0)


async def test_a_snapshot_outlives_its_machine_and_starts_others_until_it_is_deleted(tenant):
    await tenant.create("one")
    await tenant.run("one", "echo saved >file")
    await tenant.call(SaveSnapshot(machine="one", name="ready"))
    await tenant.call(DestroyMachine(machine="one"))

    wrong = await tenant.refused("invalid_argument", new(from_snapshot="ready", memory_mib=512))
    assert "memory_mib = 256" in wrong.message
    names = ["a", "b", "c"]
    made, _ = await tenant.at_once(*(CreateMachine(name=n, from_snapshot="ready") for n in names))
    assert [(each.memory_mib, each.disk_gib) for each in made] == [(256, 1)] * 3

    await tenant.call(DeleteSavedState(name="ready"))
    assert (await tenant.call(ListSnapshots())).snapshots == []
    await tenant.refused("not_found", new(from_snapshot="ready"))
    await tenant.refused("not_found", DeleteSavedState(name="ready"))
    for name in names:
        assert await tenant.run(name, "echo $HOSTNAME >>file; cat file") == f"saved\n{name}\n"


async def test_a_suspended_machine_wakes_with_its_processes(tenant):
    await tenant.create("one")
    pid = await tenant.run("one", "sleep 600 >/dev/null 2>&1 & echo $!")
    for hibernate, state in ((False, "paused"), (True, "hibernated")):
        suspended = await tenant.call(SuspendMachine(machine="one", hibernate=hibernate))
        assert suspended.state == (await tenant.get("one")).state == state
        await tenant.run("one", f"kill -0 {pid}")
        assert (await tenant.get("one")).state == "running"
    await tenant.call(SuspendMachine(machine="one"))
    assert (await tenant.call(ResumeMachine(machine="one"))).state == "running"


async def test_a_machine_is_extended_within_the_longest_lifetime(tenant):
    tenant.set_policy("max_lifetime_s = 10000")
    await tenant.call(new("one", lifetime_s=3600))
    extended = await tenant.call(ExtendMachine(machine="one", lifetime_s=7200))
    assert is_from_now(extended.expires_at, 7200)
    await tenant.refused("policy_denied", ExtendMachine(machine="one", lifetime_s=10001))
    assert (await tenant.get("one")).expires_at == extended.expires_at


async def test_egress_beyond_the_ceiling_needs_approval(tenant):
    await tenant.create("one")
    assert (await tenant.call(SetEgress(machine="one", allow=[API]))).egress == [API]
    wider = SetEgress(machine="one", allow=[API, BEYOND])
    for request in (wider, new("two", egress=[BEYOND])):
        error = await tenant.refused("policy_denied", request)
        assert isinstance(error, ApprovalNeededError)
        assert error.entries == (BEYOND,)
    assert (await tenant.get("one")).egress == [API]

    approved = Caller(approved=(BEYOND,))
    assert set((await tenant.call(wider, approved)).egress) == {API, BEYOND}
    assert (await tenant.call(new("two", egress=[BEYOND]), approved)).egress == [BEYOND]
    assert (await tenant.call(SetEgress(machine="one", allow=[]))).egress == []


async def test_no_approval_lifts_a_machines_own_ceiling(tenant):
    await tenant.call(new("one", egress_ceiling=[API]))
    wider = SetEgress(machine="one", allow=[DOCS])
    error = await tenant.refused("policy_denied", wider, Caller(approved=(DOCS,)))
    assert not isinstance(error, ApprovalNeededError)
    assert (await tenant.call(SetEgress(machine="one", allow=[API]))).egress == [API]


@pytest.mark.parametrize("limit", ["machines = 2", "total_memory_mib = 512"])
async def test_concurrent_creates_fill_a_limit_exactly(tenant, limit):
    tenant.set_policy(limit)
    made, codes = await tenant.at_once(*[new()] * 5)
    assert (len(made), codes) == (2, ["limit_reached"] * 3)
    assert await tenant.names() == sorted(each.machine for each in made)
    assert f"limits.{limit}" in (await tenant.refused("limit_reached", new())).message
    await tenant.call(DestroyMachine(machine=made[0].machine))
    await tenant.call(new())


@pytest.mark.parametrize("limit", ["machines = 4", "total_memory_mib = 1024"])
async def test_concurrent_forks_fill_a_limit_exactly(tenant, limit):
    tenant.set_policy(limit)
    await tenant.create("one", "two")
    await tenant.refused("limit_reached", Fork(machine="one", count=3))
    made, codes = await tenant.at_once(*[Fork(machine="one"), Fork(machine="two")] * 2)
    assert (len(made), codes) == (2, ["limit_reached"] * 2)
    assert await tenant.names() == sorted(["one", "two", *(each.machines[0] for each in made)])


async def test_saved_states_are_counted_across_machines(tenant):
    tenant.set_policy("max_saved_states = 2")
    await tenant.create("one", "two", "three")
    await tenant.call(Checkpoint(machine="one", name="first"))
    saved, codes = await tenant.at_once(
        Checkpoint(machine="two", name="second"), SaveSnapshot(machine="three", name="second")
    )
    assert (len(saved), codes) == (1, ["limit_reached"])
    third = Checkpoint(machine="three", name="third")
    assert "max_saved_states = 2" in (await tenant.refused("limit_reached", third)).message
    await tenant.call(DestroyMachine(machine="one"))
    await tenant.call(third)


async def test_a_policy_edit_binds_the_very_next_call(tenant):
    await tenant.create("one", "two")
    for name in ("one", "two"):
        tenant.set_policy("allow_root = false")
        await tenant.refused("policy_denied", Exec(machine=name, command="id -u", user="root"))
        tenant.set_policy("allow_root = true")
        assert await tenant.run(name, "id -u", user="root") == "0\n"


async def test_a_bad_policy_file_leaves_the_last_good_one_in_force(tenant):
    tenant.set_policy("machines = 2")
    assert (await tenant.call(ListMachines())).notes == []
    tenant.set_policy('machines = "many"')
    listing = await tenant.call(ListMachines())
    assert listing.limits["machines"] == 2
    (note,) = listing.notes
    assert "last good version" in note
    await tenant.create("one", "two")
    await tenant.refused("limit_reached", new())

    tenant.set_policy("machines = 3")
    listing = await tenant.call(ListMachines())
    assert (listing.limits["machines"], listing.notes) == (3, [])


async def test_a_caller_narrowed_to_a_machine_has_only_it_and_its_forks(tenant):
    await tenant.create("mine", "secret")
    await tenant.call(SaveSnapshot(machine="secret", name="ready"))
    narrow = Caller(machine_id=await tenant.id_of("mine"))
    await tenant.call(Fork(machine="mine", name="child"), narrow)
    await tenant.call(Fork(machine="child", name="grandchild"))
    await tenant.run("grandchild", "true", narrow)
    assert await tenant.names(narrow) == ["child", "grandchild", "mine"]
    assert await tenant.names() == ["child", "grandchild", "mine", "secret"]
    assert (await tenant.call(ListMachines(), narrow)).snapshots == []
    overview = await tenant.call(GetOverview(), narrow)
    assert (len(overview.machines), overview.usage) == (3, None)

    hidden = await tenant.refused("not_found", DestroyMachine(machine="secret"), narrow)
    missing = await tenant.refused("not_found", DestroyMachine(machine="oak"), narrow)
    assert "mine" in missing.message
    assert "secret" not in missing.message
    assert hidden.message == missing.message.replace("`oak`", "`secret`")
    for request in (
        new(),
        new("secret"),
        SaveSnapshot(machine="mine", name="ready"),
        DeleteSavedState(name="ready"),
        ListSnapshots(),
        GetUsage(),
    ):
        assert "secret" not in (await tenant.refused("policy_denied", request, narrow)).message

    narrower = Caller(machine_id=await tenant.id_of("child"))
    assert await tenant.names(narrower) == ["child", "grandchild"]
    assert (await tenant.get("child", narrower)).parent is None


async def test_a_caller_narrowed_to_some_tools_has_only_those(tenant):
    await tenant.create("one")
    narrow = Caller(tools=("exec",))
    await tenant.run("one", "true", narrow)
    for request in (
        new(),
        Fork(machine="one"),
        ListMachines(),
        GetMachine(machine="one"),
        GetOverview(),
        GetUsage(),
        DestroyMachine(machine="one"),
        DestroyMachine(machine="oak"),
    ):
        assert "limited to exec" in (await tenant.refused("policy_denied", request, narrow)).message
    assert await tenant.names(Caller(tools=("list_machines",))) == ["one"]
    await tenant.call(new(), Caller(tools=("create_isolated_machine",)))


async def test_only_the_operator_makes_and_sees_a_service(tenant):
    request = CreateService(name="store", **SIZE)
    await tenant.refused("policy_denied", request)
    await tenant.call(request, OPERATOR)
    assert (await tenant.get("store", OPERATOR)).service
    assert (await tenant.names(), await tenant.names(OPERATOR)) == ([], ["store"])
    await tenant.refused("not_found", Exec(machine="store", command="true"))
    await tenant.refused("not_found", DestroyMachine(machine="store"))
    assert "store" not in (await tenant.refused("not_found", GetMachine(machine="oak"))).message
    await tenant.run("store", "true", OPERATOR)


async def test_a_machine_reaches_a_service_by_name_while_on_its_network(tenant):
    await tenant.call(CreateService(name="db", **SIZE), OPERATOR)
    await tenant.call(SetNetworks(machine="db", networks=["data"]), OPERATOR)
    await tenant.run("db", start_server("0.0.0.0", 80), OPERATOR, user="root")
    await tenant.create("one")
    overview = await tenant.call(GetOverview(), Caller(at_console=True))
    assert [(each.machine, each.kind) for each in overview.closed] == [("db", "service")]

    await tenant.refused("policy_denied", SetNetworks(machine="one", networks=["secret"]))
    joined = await tenant.call(SetNetworks(machine="one", networks=["data"]))
    assert (joined.networks, joined.peers) == (["data"], ["db"])
    assert (await tenant.get("one")).peers == ["db"]
    assert await tenant.run("one", get("db")) == "hello from db\n"

    assert (await tenant.call(SetNetworks(machine="one", networks=[]))).peers == []
    cut_off = await tenant.call(Exec(machine="one", command=get("db")))
    assert (cut_off.stdout, cut_off.effects.hosts_denied) == ("", ["db"])


async def test_an_exposed_port_is_served_until_it_is_closed(tenant):
    urls = {}
    for name in ("one", "two"):
        await tenant.create(name)
        await tenant.run(name, start_server("127.0.0.1", 8000))
        urls[name] = (await tenant.call(ExposePort(machine=name, port=8000))).url
        assert (await tenant.get(name)).ports == {8000: urls[name]}
        assert await visit(urls[name]) == (200, f"hello from {name}\n")

    assert (await tenant.call(ExposePort(machine="one", port=8000, close=True))).url is None
    assert (await tenant.get("one")).ports == {}
    assert (await visit(urls["one"]))[0] == 404
    assert await visit(urls["two"]) == (200, "hello from two\n")
    tenant.set_policy(tables="[ingress]\nallow = false")
    await tenant.refused("policy_denied", ExposePort(machine="one", port=8000))


async def test_usage_counts_what_was_done_and_what_is_held(tenant):
    tenant.set_policy("machines = 7")
    before = await tenant.call(GetUsage())
    assert set(before.now.model_dump().values()) == {0}
    await tenant.create("one", "two")
    await tenant.call(Fork(machine="one", name="three"))
    for name in ("one", "two"):
        await tenant.run(name, "true")
    await tenant.call(Checkpoint(machine="one", name="good"))
    await tenant.call(SuspendMachine(machine="two", hibernate=True))

    async def has_been_metered():
        return (await tenant.call(GetUsage())).machine_hours > before.machine_hours

    await eventually(has_been_metered)
    usage = await tenant.call(GetUsage())
    assert (usage.tenant, usage.month) == (tenant.name, f"{datetime.now(UTC):%Y-%m}")
    assert usage.machines_created == before.machines_created + 3
    assert usage.commands == before.commands + 2
    assert usage.limits["machines"] == 7
    now = usage.now
    assert (now.machines, now.awake_machines, now.saved_states) == (3, 2, 1)
    assert (now.vcpus, now.memory_mib, now.disk_gib) == (3, 768, 3)
    assert now.saved_bytes > 0
    assert (await tenant.call(GetUsage(month="2001-01"))).machines_created == 0


async def test_only_the_operator_lists_every_tenants_usage(tenant, stranger):
    await tenant.create("one", "two")
    await tenant.refused("policy_denied", ListUsage())
    usages = (await stranger.call(ListUsage(), OPERATOR)).tenants
    assert [each.now.machines for each in usages if each.tenant == tenant.name] == [2]


async def test_the_overview_shows_who_descends_from_whom(tenant):
    await tenant.create("one", "two")
    await tenant.call(Fork(machine="one", name="child"))
    await tenant.call(Fork(machine="child", name="grandchild"))
    await tenant.call(DestroyMachine(machine="child"))
    overview = await tenant.call(GetOverview())
    assert (overview.tenant, overview.usage.now.machines) == (tenant.name, 3)
    assert {each.machine: each.ancestor_id for each in overview.machines} == {
        "one": None,
        "two": None,
        "grandchild": await tenant.id_of("one"),
    }
    for each in overview.machines:
        assert each.machine_id == await tenant.id_of(each.machine)


async def test_a_timeline_has_one_machines_records_and_can_be_followed(tenant):
    async def timeline_with_a_command(**arguments):
        timeline = await tenant.call(GetTimeline(machine="one", **arguments))
        return timeline if commands(timeline) else None

    def commands(timeline):
        return [(each["who"], each["command"]) for each in timeline.records if "command" in each]

    await tenant.create("one", "two")
    await tenant.run("two", "echo elsewhere")
    await tenant.run("one", "echo first", Caller(who="ada"))
    first = await eventually(timeline_with_a_command)
    assert first.machine_id == await tenant.id_of("one")
    assert first.records[0]["event"] == "machine_created"
    assert commands(first) == [("ada", "echo first")]

    await tenant.run("one", "echo second", Caller(who="bob"))
    since = {"after": first.records[-1]["hash"], "read_at": first.read_at}
    second = await eventually(lambda: timeline_with_a_command(**since))
    assert commands(second) == [("bob", "echo second")]


async def test_a_long_exec_reports_progress_and_cancelling_it_kills_its_job(tenant):
    async def cancel(message):
        messages.append(message)
        scope.cancel()

    async def has_no_jobs():
        return not (await tenant.get("one")).jobs

    await tenant.create("one")
    messages = []
    with anyio.CancelScope() as scope:
        await tenant.call(Exec(machine="one", command="sleep 600"), progress=cancel)
    assert scope.cancelled_caught
    job = re.fullmatch(r"(\S+) is running \(\d+ s\)", messages[0])[1]
    await eventually(has_no_jobs)
    assert (await tenant.call(ReadJob(machine="one", job=job))).status == "killed"


async def test_a_cancelled_exec_with_a_request_id_goes_on_for_its_retry(tenant):
    async def cancel(message):
        scope.cancel()

    await tenant.create("one")
    command = "echo ran >>runs; until [ -e go ]; do sleep 0.05; done; cat runs"
    with anyio.CancelScope() as scope:
        await tenant.call(Exec(machine="one", command=command, request_id="cut"), progress=cancel)
    assert scope.cancelled_caught
    await tenant.call(WriteFile(machine="one", path="go", text=""))
    assert await tenant.run("one", command, request_id="cut") == "ran\n"


async def test_a_cancelled_create_leaves_nothing_or_a_whole_machine(tenant):
    async def has_the_machine():
        outcome = await tenant.attempt(new("one"))
        assert not isinstance(outcome, FirecellError) or outcome.code == "already_exists", outcome
        return await tenant.names() == ["one"]

    await tenant.create("first")
    started = anyio.current_time()
    await tenant.create("timed")
    whole_s = anyio.current_time() - started
    await tenant.clear()
    for share in (0.05, 0.3, 0.6, 0.9):
        with anyio.move_on_after(share * whole_s):
            await tenant.create("one")
        await eventually(has_the_machine)
        await tenant.run("one", "true")
        assert (await tenant.call(GetUsage())).now.machines == 1
        await tenant.call(DestroyMachine(machine="one"))

    tenant.set_policy("machines = 1")
    await tenant.create("one")


# Last, since a machine made after it would cost another boot.
async def test_the_operator_removes_one_tenant_with_all_that_it_has(tenant, stranger):
    await tenant.create("one", "two")
    await tenant.call(SaveSnapshot(machine="one", name="ready"))
    await tenant.refused("policy_denied", RemoveTenant())
    await stranger.call(RemoveTenant(), OPERATOR)
    assert await tenant.names() == ["one", "two"]

    await tenant.call(RemoveTenant(), OPERATOR)
    listing = await tenant.call(ListMachines())
    assert (listing.machines, listing.snapshots) == ([], [])
    assert (await tenant.call(GetUsage())).machines_created == 0
    assert (await tenant.call(ListUsage(), OPERATOR)).tenants == []
