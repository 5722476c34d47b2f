import os

import pytest

from sandbox_core.system.unix import connect, listen, peer_pid

pytestmark = pytest.mark.anyio

WAIT_S = 10


async def assert_reaches(stream, server):
    async with stream:
        await stream.send(b"hello")
        server.settimeout(WAIT_S)
        with server.accept()[0] as accepted:
            accepted.settimeout(WAIT_S)
            assert accepted.recv(5) == b"hello"


async def test_a_path_may_be_longer_than_a_socket_address(tmp_path):
    path = tmp_path / ("a" * 200) / ("b" * 200) / "api.sock"
    path.parent.mkdir(parents=True)
    with listen(path) as server:
        assert path.is_socket()
        await assert_reaches(await connect(path), server)


async def test_a_link_to_a_socket_is_refused_and_the_socket_is_not(tmp_path):
    real, link = tmp_path / "real.sock", tmp_path / "link.sock"
    link.symlink_to(real)
    with listen(real) as server:
        with pytest.raises(ConnectionRefusedError):
            await connect(link)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        await assert_reaches(await connect(real), server)


async def test_listening_replaces_a_socket_that_was_left(tmp_path):
    path = tmp_path / "api.sock"
    listen(path).close()
    with pytest.raises(ConnectionRefusedError):
        await connect(path)
    with listen(path) as server:
        await assert_reaches(await connect(path), server)


async def test_the_peer_is_named_by_the_kernel(tmp_path):
    with listen(tmp_path / "api.sock"):
        async with await connect(tmp_path / "api.sock") as stream:
            assert peer_pid(stream) == os.getpid()


async def test_a_failed_connection_leaks_no_descriptor(tmp_path):
    listen(tmp_path / "api.sock").close()
    before = set(os.listdir("/proc/self/fd"))
    with pytest.raises(ConnectionRefusedError):
        await connect(tmp_path / "api.sock")
    assert set(os.listdir("/proc/self/fd")) <= before
