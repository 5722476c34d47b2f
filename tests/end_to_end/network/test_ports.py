"""Exposed ports, as a browser on the host meets them."""

import re
from urllib.parse import urlsplit

import pytest
from anyio import to_thread

from tests.support.world import start_server

pytestmark = pytest.mark.anyio


async def visit(world, url):
    with world.island.connect(urlsplit(url).port) as client, client.makefile() as answer:
        client.sendall(f"GET / HTTP/1.0\r\nHost: {urlsplit(url).netloc}\r\n\r\n".encode())
        head, _, body = (await to_thread.run_sync(answer.read)).partition("\n\n")
    return int(head.split()[1]), body


@pytest.fixture
async def url(machine):
    await machine.run(start_server("127.0.0.1", 8000))
    return (await machine.call("expose_port", port=8000))["url"]


async def test_a_server_on_the_guests_localhost_is_reached_only_by_its_url(machine, url, world):
    greeting = (200, f"hello from {machine.name}\n")
    assert re.fullmatch(r"http://[0-9a-f]{32}\.localhost:\d+/", url)
    assert await visit(world, url) == greeting
    for host in ("localhost", "127.0.0.1", f"{'0' * 32}.localhost"):
        assert (await visit(world, f"http://{host}:{urlsplit(url).port}/"))[0] == 404

    await machine.call("suspend_machine", hibernate=True)
    assert await visit(world, url) == greeting

    upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    with world.island.connect(urlsplit(url).port) as client, client.makefile("rb") as lines:
        client.sendall(f"GET / HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\n{upgrade}\r\n".encode())
        assert b" 101 " in next(lines)
        client.sendall(b"both ways\n")
        assert b"both ways\n" in lines
        await machine.call("expose_port", port=8000, close=True)
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    assert (await visit(world, url))[0] == 404


@pytest.mark.slow
async def test_a_url_stays_with_its_machine_for_as_long_as_policy_allows(machine, url, world):
    greeting = (200, f"hello from {machine.name}\n")
    child = await machine.fork()
    listed = await machine.tools.listed()
    assert listed[machine.name]["ports"] == {"8000": url}
    assert not listed[child.name].get("ports")
    status, text = await visit(world, (await child.call("expose_port", port=9))["url"])
    assert (status, "nothing listens on port 9" in text) == (502, True)

    await machine.exec("true", rollback="always")
    await machine.call("suspend_machine")
    assert await visit(world, url) == greeting
    world.sandbox.kill_daemon()
    assert (await machine.call("expose_port", port=8000))["url"] == url
    assert await visit(world, url) == greeting

    world.set_policy(more="[ingress]\nallow = false")
    assert "ingress.allow" in await machine.error("expose_port", port=8001)
    assert (await visit(world, url))[0] == 404
    world.set_policy()
    await machine.run("true")
    assert await visit(world, url) == greeting
    await machine.call("destroy_machine")
    assert (await visit(world, url))[0] == 404


async def test_exposing_a_port_on_which_nothing_listens_says_so(machine, url):
    (note,) = (await machine.call("expose_port", port=8001))["notes"]
    assert note.startswith("Nothing listens on port 8001")
    assert "notes" not in await machine.call("expose_port", port=8000)


async def test_a_fork_that_replaces_its_parent_takes_its_urls(machine, url, world):
    fork = await machine.fork()
    await fork.run(start_server("127.0.0.1", 8001))
    displaced, own = [(await fork.call("expose_port", port=port))["url"] for port in (8000, 8001)]
    await machine.call("destroy_machine", replace_with=fork.name)
    for is_restarted in (False, True):
        if is_restarted:
            world.sandbox.kill_daemon()
        assert (await machine.tools.listed())[machine.name]["ports"] == {"8000": url, "8001": own}
        for each in (url, own):
            assert await visit(world, each) == (200, f"hello from {fork.name}\n")
        assert (await visit(world, displaced))[0] == 404
        denied = await machine.exec("echo > /dev/tcp/docs.example.com/80")
        assert f'machine="{machine.name}"' in denied["effects"]["denials"][0]["remedy"]
