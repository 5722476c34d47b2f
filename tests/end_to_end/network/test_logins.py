"""Saved logins and lasting credentials in real machines."""

import json
import secrets
import shlex

import pytest

from sandbox_core.api import Caller
from sandbox_core.api.jobs import Exec, SendToJob
from sandbox_core.api.saving import Fork, RestoreCheckpoint
from sandbox_core.api.streams import StartJob
from sandbox_core.credentials.logins import SavedLogins
from sandbox_core.errors import FirecellError
from sandbox_core.rpc.client import SocketHost
from tests.end_to_end.network.test_credentials import files_with
from tests.support.world import API

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

ANTHROPIC = "api.anthropic.com"
OPERATOR = Caller(operator=True, who="test")
_CURL = "curl -s -o /dev/null -w '%{http_code}'"
# Prints the two statuses, such as 200/200.
ASK = (
    f'echo $({_CURL} -H "X-Api-Key: $ANTHROPIC_API_KEY" -d hi https://{ANTHROPIC}/v1/messages)/'
    f'$({_CURL} -H "Authorization: Bearer $TOKEN" https://{API}/private)'
)
# It never rests, so that a request is under way whenever the guest comes back. That one is lost.
AGENT = f"export -p | grep -E 'API_KEY|TOKEN' > held; while :; do {ASK} >> log; done"
WORKS, DEAD = "200/200", "403/403"


class Bench:
    def __init__(self, world):
        self.world, self.home = world, world.sandbox.home
        self.key = f"sk-ant-api03-{secrets.token_hex(24)}"
        self.logins = SavedLogins(self.home)

    def set_policy(self, keys=""):
        secret = self.home.path.parent / "client-secret"
        secret.write_text("the-clients-own-secret")
        hosts = [API, ANTHROPIC]
        pins = ", ".join(f'"{host}" = "127.0.0.1"' for host in hosts)
        self.world.sandbox.set_policy(
            more=f"[egress]\nallow = {json.dumps(hosts)}\n"
            f"[upstream]\nca_file = '{self.world.servers.ca_file}'\npin = {{ {pins} }}\n"
            f'[credentials.api]\nprovider = "oauth2"\nenv = "TOKEN"\nhosts = ["{API}"]\n'
            'token_url = "http://127.0.0.1/oauth/token"\nclient_id = "c"\n'
            'revocation_url = "http://127.0.0.1/oauth/revoke"\n'
            f"client_secret = {{ from_file = '{secret}' }}\n{keys}"
        )

    async def call(self, request, caller=OPERATOR, tenant="local"):
        return await SocketHost(self.home).call(tenant, request, caller=caller)

    async def start(self, machine, **fields):
        fields = {"credentials": ["login-claude", "api"], "lasting_credentials": True} | fields
        started = await self.call(StartJob(machine=machine.name, command=AGENT, **fields))
        await machine.run("until [ -s log ]; do sleep 0.05; done")
        return started.job

    def keys_seen(self):
        requests = self.world.servers.requests
        return {seen.headers["X-Api-Key"] for seen in requests if seen.host == ANTHROPIC}


@pytest.fixture
def bench(world):
    bench = Bench(world)
    bench.set_policy()
    bench.logins.save("local", "claude", bench.key)
    yield bench
    bench.logins.remove("local", "claude")


@pytest.fixture
async def machine(bench, tools):
    return await tools.create(egress=[API, ANTHROPIC])


async def answer_in(machine):
    """What the job's placeholders get, from any process of that machine."""
    return (await machine.run(f". ./held; {ASK}")).strip()


async def assert_never_refused(machine):
    """A connection may have been cut, which an agent tries again."""
    log = await machine.run(
        "n=$(($(wc -l < log) + 2)); "
        "until tail -n +$n log | grep -qv 000; do sleep 0.05; done; cat log"
    )
    assert set(log.replace("/", " ").split()) <= {"200", "000"}


async def test_only_the_operator_names_a_login_and_only_the_tenants_own(bench, machine, tools):
    assert "login" not in str((await tools.call("list_machines"))["credentials"])
    refused = await machine.error("exec", command="true", credentials=["login-claude"])
    assert "Only the operator" in refused
    for fields in ({"credentials": ["login-claude"]}, {"lasting_credentials": True}):
        with pytest.raises(FirecellError, match="Only the operator"):
            await bench.call(StartJob(machine=machine.name, command="true", **fields), Caller())
    bench.logins.save("other", "codex", "sk-proj-of-another-tenant")
    with pytest.raises(FirecellError, match="firecell login codex"):
        await bench.call(StartJob(machine=machine.name, command="id", credentials=["login-codex"]))
    bench.logins.remove("other", "codex")

    job = await bench.start(machine, lasting_credentials=False)
    assert (await answer_in(machine), bench.keys_seen()) == (WORKS, {bench.key})
    assert "OAUTH" not in await machine.run("cat held")
    (fork,) = (await bench.call(Fork(machine=machine.name))).machines
    assert await answer_in(type(machine)(tools, fork)) == DEAD
    result = await machine.call("send_to_job", job=job, signal="KILL")
    assert result["effects"]["credentials_used"] == ["login-claude", "api"]
    assert await answer_in(machine) == DEAD


async def test_a_policys_own_credential_keeps_the_name_of_a_login(bench, machine, tmp_path):
    (tmp_path / "own").write_text("the-policys-own-key")
    bench.set_policy(
        f'[credentials.login-claude]\nprovider = "static"\nfrom_file = "{tmp_path}/own"\n'
        f'env = "OWN"\nhosts = ["{ANTHROPIC}"]\nheaders = ["x-api-key"]\n'
    )
    ask = f'{_CURL} -H "X-Api-Key: $OWN$ANTHROPIC_API_KEY" -d hi https://{ANTHROPIC}/v1/messages'
    assert await machine.run(ask, credentials=["login-claude"]) == "200"
    await bench.call(Exec(machine=machine.name, command=ask, credentials=["login-claude"]))
    keys = [seen.headers["X-Api-Key"] for seen in bench.world.servers.requests[-2:]]
    assert keys == ["the-policys-own-key"] * 2


async def test_lasting_placeholders_work_after_a_restart_and_under_the_policy_of_the_moment(
    bench, machine, world
):
    job = await bench.start(machine)
    world.sandbox.kill_daemon()
    await assert_never_refused(machine)
    world.sandbox.cli("daemon", "stop")
    assert not world.servers.tokens.live()
    await assert_never_refused(machine)
    await machine.call("suspend_machine", hibernate=True)
    assert files_with(bench.key, bench.home.path) == {bench.home.logins("local") / "claude"}
    await assert_never_refused(machine)

    bench.set_policy('paths = ["/other"]')
    assert await answer_in(machine) == "200/403"
    bench.set_policy()
    bench.logins.remove("local", "claude")
    assert await answer_in(machine) == "403/200"
    bench.logins.save("local", "claude", f"{bench.key}-new")
    assert await answer_in(machine) == WORKS
    assert bench.keys_seen() == {bench.key, f"{bench.key}-new"}

    result = await machine.call("send_to_job", job=job, signal="KILL")
    assert "dead" not in str(result.get("notes"))
    world.sandbox.kill_daemon()
    assert await answer_in(machine) == DEAD
    own_key = shlex.quote("X-Api-Key: sk-ant-api03-the-guests-own")
    assert "takes no key" in await machine.run(f"curl -s -H {own_key} https://{ANTHROPIC}/")


async def test_lasting_placeholders_go_only_where_the_operator_takes_them(
    bench, machine, tools, world
):
    job = await bench.start(machine)
    await machine.call("checkpoint", name="start")
    restore = RestoreCheckpoint(machine=machine.name, name="start")
    await bench.call(restore)
    await assert_never_refused(machine)

    (name,) = (await bench.call(Fork(machine=machine.name))).machines
    fork = type(machine)(tools, name)
    await assert_never_refused(fork)
    await fork.call("send_to_job", job=job, signal="KILL")
    assert (await answer_in(fork), await answer_in(machine)) == (DEAD, WORKS)

    await machine.call("save_snapshot", name="with-a-login")
    copy = await tools.create(from_snapshot="with-a-login", egress=[API, ANTHROPIC])
    for other in (copy, await machine.fork()):
        assert await answer_in(other) == DEAD
        await other.call("destroy_machine")
    await tools.call("delete_saved_state", name="with-a-login")

    kill = SendToJob(machine=machine.name, job=job, signal="KILL")
    await bench.call(kill)
    await bench.call(restore)
    await assert_never_refused(machine)
    await bench.call(kill)
    await bench.call(restore, Caller())
    assert await answer_in(machine) == DEAD
    world.sandbox.kill_daemon()
    assert await answer_in(machine) == DEAD
