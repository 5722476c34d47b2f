import pytest

from policies import delegation
from policies.limits import Refusal
from policies.names import MAX_NAME_CHARS
from policies.network.access import Access
from policies.network.permissions import NetworkPermissions
from policies.network.presets import GITHUB
from policies.network.route import DeniedError, RequestSummary

SIZE = {"vcpus": 1, "memory_mib": 512, "disk_gib": 2}


@pytest.fixture
def delegated(policy_of):
    """The access of a machine with the egress `own`, made by a run with the egress `of_run`."""

    def build(own, of_run, offer=("*",), **given):
        policy, presets = policy_of(f"[egress]\nallow = {list(offer)}"), {"@github": GITHUB}
        run = NetworkPermissions(allow=of_run, **given)
        within = Access(policy, run, presets, "local", "run")
        narrowed = delegation.narrowed(policy, run, SIZE)
        return Access(
            narrowed, NetworkPermissions(allow=own), presets, "local", "own", None, within
        )

    return build


def test_naming_an_address_under_the_runs_star_gains_nothing(delegated):
    access = delegated(["192.0.2.1", "example.com"], ["*"])
    assert access.route("example.com", 443).entries
    with pytest.raises(DeniedError, match="the run that made"):
        access.route("192.0.2.1", 443)


@pytest.mark.parametrize(("own", "of_run"), [("github.com", "@github"), ("@github", "github.com")])
def test_a_preset_on_either_side_keeps_it_read_only(delegated, own, of_run):
    push = RequestSummary("POST", "/a/b.git/git-receive-pack", has_body=True, tls=True)
    delegated(["github.com"], ["github.com"]).route("github.com", 443).admit(push)
    with pytest.raises(DeniedError):
        delegated([own], [of_run]).route("github.com", 443).admit(push)


def test_it_can_have_a_preset_of_the_runs_and_what_a_person_approved(delegated):
    entries = ["@github", "example.com"]
    access = delegated(entries, entries, offer=["@github"], approved=["example.com"])
    assert access.route("github.com", 443).sources
    assert access.route("example.com", 443).entries


def test_a_name_is_tagged_once_and_must_still_fit():
    tagged = delegation.own_name("build", "3fa9c1ffff")
    assert tagged == delegation.own_name(tagged, "3fa9c1ffff") == "build-3fa9c1"
    with pytest.raises(Refusal, match="shorter"):
        delegation.check_name(delegation.own_name("x" * MAX_NAME_CHARS, "3fa9c1ffff"))
