"""What a session on stdio leaves in the audit log."""

import json
import subprocess

import pytest

from tests.support.homes import until
from tests.support.hosted import audit
from tests.support.world import API, DOCS, get

pytestmark = pytest.mark.anyio

SECRET = "a-secret-of-the-operators"


async def test_calls_commands_egress_and_credentials_are_on_record_and_nothing_private(
    tools, world
):
    sandbox = world.sandbox
    (sandbox.path.parent / "key").write_text(SECRET)
    world.set_policy(
        more=f"[credentials.api]\nprovider = 'static'\nfrom_file = '{sandbox.path.parent}/key'\n"
        f"env = 'TOKEN'\nhosts = ['{API}']"
    )
    machine = await tools.create(name="audited", egress=[API])
    command = (
        f'curl -s -H "Authorization: Bearer $TOKEN" "https://{API}/items?q=$QUERY" | tr a-z A-Z; '
        f"echo $TOKEN > kept; {get(DOCS)}; exit 3"
    )
    result = await machine.exec(
        command, credentials=["api"], env={"QUERY": "private-1"}, stdin="private-2"
    )
    assert "HELLO FROM" in result["stdout"]
    await machine.call("write_file", path="note", text="private-3")
    await machine.call("copy_in", source="servers.crt", destination="ca")
    await machine.error("set_egress", allow=["*"])
    # What a job left running is on record too, though no result tells of it.
    await machine.run(f"(until [ -e go ]; do sleep 0.1; done; {get(API)}) >/dev/null 2>&1 &")
    await machine.call("write_file", path="go", text="")
    await until(lambda: len(audit(sandbox, machine="audited", decision="allowed")) >= 2)
    await machine.call("destroy_machine")
    await until(lambda: audit(sandbox, machine="audited", operation="destroy_machine"))

    printed = sandbox.cli("audit", "--machine=audited", "--json").stdout
    records = [json.loads(line) for line in printed.splitlines()]

    def find(event, **wanted):
        return [r for r in records if r["event"] == event and wanted.items() <= r.items()]

    job = result["job"]
    (started,), (ended,) = find("job_started", job=job), find("job_ended", job=job)
    assert (started["command"], started["credentials"]) == (command, ["api"])
    assert (ended["exit_code"], ended["files"]["added"]) == (3, ["/home/agent/kept"])
    assert find("credential_used", credential="api", job=job, method="GET", path="/items")
    assert find("egress", host=API, decision="allowed", method="GET")
    assert find("egress", host=DOCS, decision="denied")[0]["reason"]
    assert [(each["operation"], each["outcome"]) for each in find("call")] == [
        *(
            ("create_isolated_machine", "ok"),
            ("exec", "ok"),
            ("write_file", "ok"),
            ("copy_in", "ok"),
        ),
        *(("set_egress", "policy_denied"), ("exec", "ok"), ("write_file", "ok")),
        ("destroy_machine", "ok"),
    ]
    assert {each["who"].partition(":")[0] for each in find("call")} == {"stdio"}
    assert not any(text in printed for text in (SECRET, "private-", "HELLO", "firecell_"))
    assert "is whole" in sandbox.cli("audit", "verify").stdout


@pytest.mark.slow
async def test_following_shows_records_as_they_come(tools, world):
    sandbox = world.sandbox
    command = [*sandbox.command, "audit", "--follow", "--machine=followed", "--event=call"]
    with subprocess.Popen(command, env=sandbox.environment, stdout=subprocess.PIPE) as follower:
        try:
            for operation in ("destroy_machine", "diff_machine"):
                await tools.error(operation, machine="followed")
                assert (
                    f"operation={operation} outcome=not_found".encode()
                    in follower.stdout.readline()
                )
        finally:
            follower.kill()
