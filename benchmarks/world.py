"""Starting the server that the network's benchmarks download from, and allowing it."""

import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from benchmarks import origin
from benchmarks.measuring import Rig
from benchmarks.origin import HOST
from policies.names import LOCAL_TENANT
from sandbox_core.home import Home
from sandbox_core.network.authority import Authority

MIB = 1024 * 1024
SCHEMES = {"http": 80, "https": 443}


@asynccontextmanager
async def open_origin(
    keys: Path, address: str = "127.0.0.1", enter: Sequence[str] = ()
) -> AsyncIterator[dict[str, int]]:
    """Its port for each scheme."""
    command = [*enter, sys.executable, "-m", origin.__name__, address, str(keys)]
    async with await anyio.open_process(command, stderr=None) as server:
        assert server.stdout is not None
        lines = BufferedByteReceiveStream(server.stdout)
        yield {scheme: int(await lines.receive_until(b"\n", 16)) for scheme in SCHEMES}


def make_keys(rig: Rig) -> tuple[Path, Path]:
    """Blocks. The origin's keys, and its authority's certificate."""
    keys, certificate = rig.workspace / "origin.pem", rig.workspace / "origin.crt"
    certificate.write_text(Authority.open(keys).certificate_pem, encoding="ascii")
    return keys, certificate


def allow_origin(home: Home, ports: Mapping[str, int], certificate: Path) -> None:
    pins = ", ".join(f'"{HOST}:{SCHEMES[s]}" = "127.0.0.1:{port}"' for s, port in ports.items())
    home.policy(LOCAL_TENANT).write_text(
        f'[egress]\nallow = ["{HOST}"]\n[upstream]\nca_file = "{certificate}"\npin = {{{pins}}}\n'
    )
