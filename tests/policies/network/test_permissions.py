import pytest

from policies.limits import Refusal
from policies.network.permissions import (
    MAX_HOSTS_IN_A_QUESTION,
    NeedsApproval,
    NetworkPermissions,
    allow_command,
)
from sandbox_core.tenants.policy_file import shipped_policy

STANDARD = shipped_policy("standard")


def refusal(permissions, allow, policy, approved=()):
    with pytest.raises(Refusal) as caught:
        permissions.with_egress(allow, policy, "local", approved)
    return caught.value


def test_egress_is_replaced_within_the_ceiling():
    permissions = NetworkPermissions(allow=("@npm",)).with_egress(
        ["@pip", "@pip"], STANDARD, "local"
    )
    assert permissions == NetworkPermissions(allow=("@pip",))
    assert permissions.with_egress([], STANDARD, "local") == NetworkPermissions()


def test_host_beyond_the_ceiling_needs_a_yes_to_that_host():
    wanted = ["@pip", "a.example.com", "b.example.com"]
    asked = refusal(NetworkPermissions(), wanted, STANDARD, approved=["a.example.com"])
    assert asked.entries == ("a.example.com", "b.example.com")
    assert str(asked).endswith("run: firecell policy allow a.example.com b.example.com")
    assert (
        NetworkPermissions().with_egress(wanted, STANDARD, "local", asked.entries).egress(STANDARD)
        == wanted
    )


def test_yes_is_remembered_only_for_what_was_asked():
    permissions = NetworkPermissions().with_egress(
        ["a.example.com"], STANDARD, "local", ["a.example.com", "b.example.com"]
    )
    permissions = permissions.with_egress([], STANDARD, "local")
    assert permissions.with_egress(["a.example.com"], STANDARD, "local").allow == ("a.example.com",)
    assert isinstance(refusal(permissions, ["b.example.com"], STANDARD), NeedsApproval)


@pytest.mark.parametrize(
    ("permissions", "allow", "policy", "rule"),
    [
        (NetworkPermissions(), ["*"], STANDARD, "egress.allow"),
        (NetworkPermissions(), ["*:443"], STANDARD, "egress.allow"),
        (
            NetworkPermissions(),
            [f"h{n}.example.com" for n in range(MAX_HOSTS_IN_A_QUESTION + 1)],
            STANDARD,
            "egress.allow",
        ),
        (NetworkPermissions(), ["example.com"], shipped_policy("locked"), "egress.allow"),
        (
            NetworkPermissions(),
            ["example.com"],
            shipped_policy("standard", local=False),
            "egress.allow",
        ),
        (
            NetworkPermissions(ceiling=("@pip",)),
            ["example.com"],
            STANDARD,
            "egress_ceiling, which is fixed",
        ),
        (NetworkPermissions(ceiling=()), ["@pip"], STANDARD, "fixed: nothing"),
    ],
)
def test_some_refusals_no_yes_can_lift(permissions, allow, policy, rule):
    refused = refusal(permissions, allow, policy, approved=allow)
    assert not isinstance(refused, NeedsApproval)
    assert rule in str(refused)
    assert NetworkPermissions().with_egress(allow, shipped_policy("open"), "local").allow == tuple(
        allow
    )


@pytest.mark.parametrize(
    ("allow", "offer", "left"),
    [
        (["@pip", "example.com"], ["@pip"], ["@pip"]),
        (["*"], ["@pip", "example.com"], ["@pip", "example.com"]),
        (["*.example.com"], ["a.example.com", "example.org"], ["a.example.com"]),
        (["example.com"], ["example.com:443"], ["example.com:443"]),
        (["example.com"], ["*"], ["example.com"]),
        (["*"], [], []),
    ],
)
def test_tightened_policy_narrows_what_is_shown(policy_of, allow, offer, left):
    assert NetworkPermissions(allow=allow).egress(policy_of(f"egress.allow = {offer}")) == left


def test_policy_binds_the_networks_of_a_machine_but_not_of_a_service(policy_of):
    policy = policy_of('networks.allow = ["db"]')
    joined = NetworkPermissions().with_networks(["db", "db"], policy)
    assert (joined.joined(policy), joined.joined(STANDARD)) == (["db"], [])
    with pytest.raises(Refusal, match=r"Joining admin is refused by networks\.allow.* lists db"):
        NetworkPermissions().with_networks(["db", "admin"], policy)
    assert NetworkPermissions(service=True).with_networks(["admin"], policy).joined(policy) == [
        "admin"
    ]


def test_command_can_be_pasted_into_a_shell():
    assert (
        allow_command("acme", ["*.example.com"])
        == "firecell policy allow --tenant acme '*.example.com'"
    )
