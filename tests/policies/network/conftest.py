from pathlib import Path

import pytest

from policies.network.access import Access
from policies.network.permissions import NetworkPermissions
from policies.network.presets import GITHUB, Source
from sandbox_core.tenants.policy_file import parse_policy

PRESETS = {
    "@github": GITHUB,
    "@pip": (
        Source("mirror.example.com", 443, True, "/pypi/", is_mirror=True, authorization="Basic x"),
    ),
    "@npm": (Source("mirror.example.com", 443, True, "/npm/", is_mirror=True),),
    "@apt": (Source("apt.example.com", 3142, False, "/debian/", is_mirror=True),),
}


@pytest.fixture(scope="session")
def policy_of():
    """A policy from the text or bytes of a file."""

    def read(text="", local=True):
        content = text if isinstance(text, bytes) else text.encode()
        return parse_policy(Path("policy.toml"), content, local=local).policy

    return read


@pytest.fixture(scope="session")
def access_of(policy_of):
    """For a machine with the egress `allow`, under a policy whose ceiling is `offer`."""

    def build(allow, offer=None, more="", tenant="local", **permissions):
        policy = policy_of(f"[egress]\nallow = {list(allow if offer is None else offer)}\n{more}")
        return Access(
            policy, NetworkPermissions(allow=allow, **permissions), PRESETS, tenant, "box"
        )

    return build
