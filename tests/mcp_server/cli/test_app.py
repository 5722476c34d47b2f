import subprocess
import sys

import pytest


def test_help_imports_nothing_slow():
    code = "import sys, mcp_server.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mcp_server.cli.install" in modules
    assert not {"anyio", "mcp", "pydantic", "termios", "tomlkit"} & set(modules)


@pytest.mark.parametrize(
    "command", ["policy explain", "policy allow example.com", "machine list", "snapshot list"]
)
def test_tenant_cannot_be_a_path(firecell, command):
    done = firecell(*command.split(), "--tenant", "../policy")
    assert done.code == 2
    assert "lower-case letters" in done.err


def test_listing_machines_does_not_import_the_mcp_sdk():
    code = "import sys, mcp_server.cli.machine.commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert ("pydantic" in modules, "mcp" in modules) == (True, False)
