"""A real Vite dev server behind `expose_port`. It is installed from this host's own registry."""

import json
import re
import socket
from urllib.parse import urlsplit

import httpx2
import pytest
from websockets.asyncio.client import connect as open_websocket

from tests.support.clock import scaled
from tests.support.mcp import connect

pytestmark = [pytest.mark.anyio, pytest.mark.soak]

PAGE = '<h1>Hello</h1><script type="module" src="/main.ts"></script>'
MODULE = "export const version: number = {}; import.meta.hot?.accept()"


async def get(url, path):
    """Not every resolver knows the names under `localhost`, as browsers do."""
    address = urlsplit(url)
    async with httpx2.AsyncClient(trust_env=False, timeout=scaled(60)) as http:
        headers = {"Host": address.netloc}
        response = await http.get(f"http://127.0.0.1:{address.port}{path}", headers=headers)
    return response.raise_for_status().text


async def check_hot_reload(machine, url, version):
    assert "<h1>Hello</h1>" in await get(url, "/")
    assert f"const version = {version};" in await get(url, "/main.ts")
    (token,) = re.findall(r'const wsToken = "(.+)"', await get(url, "/@vite/client"))
    address = urlsplit(url)
    async with open_websocket(
        f"ws://{address.netloc}/?token={token}",
        sock=socket.create_connection(("127.0.0.1", address.port)),
        origin=url.rstrip("/"),
        subprotocols=["vite-hmr"],
    ) as websocket:
        assert json.loads(await websocket.recv()) == {"type": "connected"}
        await machine.call("write_file", path="app/main.ts", text=MODULE.format(version + 1))
        (update,) = json.loads(await websocket.recv())["updates"]
    assert (update["type"], update["path"]) == ("js-update", "/main.ts")
    assert f"const version = {version + 1};" in await get(url, f"/main.ts?t={update['timestamp']}")


async def test_vite_serves_a_page_and_reloads_it_also_in_the_fork_that_wins(home):
    home.configure(mirror=None)
    async with connect(home) as tools:
        machine = await tools.create(egress=["@npm"])
        await machine.call("write_file", path="app/index.html", text=PAGE)
        await machine.call("write_file", path="app/main.ts", text=MODULE.format(1))
        await machine.run("npm init -y && npm install vite@7", cwd="app", wait_s=600)
        read = await machine.exec("npx vite &", cwd="app")
        job, printed = read["job"], read["stdout"]
        while "5173" not in printed:
            assert read["effects"].get("processes_left"), read
            read = await machine.call("read_job", job=job, stdout_offset=read["next_stdout_offset"])
            printed += read["stdout"]

        exposed = await machine.call("expose_port", port=5173)
        assert "notes" not in exposed
        await check_hot_reload(machine, exposed["url"], 1)
        await machine.call("destroy_machine", replace_with=(await machine.fork()).name)
        await check_hot_reload(machine, exposed["url"], 2)

        stopped = await machine.call("send_to_job", job=job, signal="TERM")
        assert "hmr update" in stopped["stdout"]
        assert "Nothing listens" in (await machine.call("expose_port", port=5173))["notes"][0]
