"""E2B's SDKs, pointed at the server as the tenant acme."""

import e2b
import pytest

from tests.support.hosted import SMALL, new_token


@pytest.fixture
def e2b_environment(served, acme, monkeypatch):
    """Sets the variables that a program needs, and gives them for another process."""
    variables = {
        "E2B_API_URL": served.url,
        "E2B_SANDBOX_URL": served.url,
        "E2B_API_KEY": new_token(served.sandbox, "acme", for_e2b=True),
        "no_proxy": "*",
        "NO_PROXY": "*",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.fixture
def create(e2b_environment):
    """Makes small sandboxes, which `acme` destroys."""
    return lambda *template, **options: e2b.Sandbox.create(
        *template, **{"memory_mb": SMALL["memory_mib"]} | options
    )


@pytest.fixture
def box(create):
    """A running `e2b.Sandbox`."""
    return create()
