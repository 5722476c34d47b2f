"""What a real daemon makes of a policy file that is damaged. No machine is needed."""

import pytest

from sandbox_core.api.machines import ListMachines
from sandbox_core.rpc.client import SocketHost
from tests.support.homes import until

pytestmark = pytest.mark.anyio

LOCKED = '# For hostile code.\nextends = "locked"\n'


async def in_force(home, tenant="local"):
    listing = await SocketHost(home.home).call(tenant, ListMachines())
    return listing.limits["allow_root"], listing.egress_ceiling, " ".join(listing.notes)


async def test_a_locked_policy_outlasts_its_file_and_the_daemon(home):
    path = home.home.policy("local")
    path.write_text(LOCKED)
    assert await in_force(home) == (False, [], "")
    for damage in (lambda: path.write_text(""), lambda: path.write_text(LOCKED[:9]), path.unlink):
        damage()
        allow_root, ceiling, note = await in_force(home)
        assert (allow_root, ceiling) == (False, [])
        assert "last good version" in note
    home.kill_daemon()
    assert await in_force(home) == (False, [], note)

    path.write_text('extends = "standard"')
    allow_root, ceiling, note = await in_force(home)
    assert (allow_root, "@pip" in ceiling, note) == (True, True, "")


async def test_a_version_under_which_no_call_was_made_is_the_last_good_one(home):
    path, other = home.home.policy("local"), home.home.policy("other")
    other.parent.mkdir()
    path.write_text('extends = "open"')
    assert await in_force(home) == (True, ["*"], "")
    path.write_text(LOCKED)
    # The log tells when the daemon has next read the files.
    other.write_text("mistake = 1")
    await until(lambda: "mistake" in home.home.log.read_text())
    other.write_text("blunder = 1")
    await until(lambda: "blunder" in home.home.log.read_text())
    path.write_text('extends = "lockd"')
    assert (await in_force(home))[:2] == (False, [])


async def test_a_tenant_that_is_removed_takes_its_last_good_policy_with_it(home):
    home.cli("tenant", "set-policy", "acme", "open")
    home.home.policy("acme").unlink()
    assert (await in_force(home, "acme"))[1] == ["*"]
    assert "last-good-policies/acme.toml" in home.cli("tenant", "list").stdout
    home.cli("tenant", "remove", "acme", "--yes")
    _, ceiling, note = await in_force(home, "acme")
    assert ("*" in ceiling, note) == (False, "")
