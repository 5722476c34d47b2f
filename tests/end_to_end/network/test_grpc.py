"""A real gRPC client in a machine, and a real server outside."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support import grpc_echo
from tests.support.certificates import DOMAIN, write_certificate

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PLAIN, SIGNED_IN = f"plain.{DOMAIN}", f"private.{DOMAIN}"
SECRET = "the-real-secret"


@pytest.fixture
def server(world, tmp_path):
    certificate, key, _ = write_certificate(tmp_path)
    (tmp_path / "secret").write_text(SECRET)
    world.sandbox.set_policy(
        "",
        f'[egress]\nallow = ["*.{DOMAIN}"]\n'
        f"[upstream]\nca_file = '{certificate}'\npin = {{ '*.{DOMAIN}' = '127.0.0.1:8443' }}\n"
        f"[credentials.api]\nprovider = 'static'\nfrom_file = '{tmp_path}/secret'\n"
        f"env = 'TOKEN'\nhosts = ['{SIGNED_IN}']\n",
    )
    serve = (sys.executable, "-P", grpc_echo.__file__, "serve", "8443", certificate, key)
    command = world.island.command(*serve, cwd=tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield


async def install_client(world, machine):
    """On the host, since the island has no uplink."""
    python = await machine.run("python3 -c 'import platform; print(platform.python_version())'")
    directory = world.sandbox.path.parent / "client"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:"]
    pip += ["--python-version", python.strip(), "--target", directory]
    subprocess.run([*pip, f"grpcio=={version('grpcio')}"], check=True)
    shutil.copy(grpc_echo.__file__, directory)
    await machine.call("copy_in", source="client", destination="client")


async def test_every_kind_of_call_works_with_and_without_a_credential(world, tools, server):
    machine = await tools.create(egress=[PLAIN, SIGNED_IN])
    await install_client(world, machine)
    call = "python3 client/grpc_echo.py call"
    plain = await machine.exec(f"{call} {PLAIN}")
    assert plain["exit_code"] == 0, plain
    assert json.loads(plain["stdout"]) == grpc_echo.expected("nobody")
    assert plain["effects"]["hosts_reached"] == [PLAIN]
    assert not plain["effects"].get("denials")
    private = await machine.exec(f"{call} {SIGNED_IN} $TOKEN", credentials=["api"])
    assert private["exit_code"] == 0, private
    assert json.loads(private["stdout"]) == grpc_echo.expected(f"Bearer {'*' * len(SECRET)}")
