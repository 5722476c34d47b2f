import socket
from urllib.parse import urlsplit

import anyio
import pytest

from sandbox_core.network import ingress
from sandbox_core.network.http import OutageError
from sandbox_core.network.ingress import IngressProxy, new_label
from tests.sandbox_core.network.rig import FakeMachine
from tests.sandbox_core.network.sockets import DEADLINE_S, UPGRADE, Connection, Server, request, web


class Door:
    def __init__(self, portal, port_file):
        self.call = portal.call
        self.port_file = port_file
        self.exposed = {}
        self._portal = portal
        self._wires = []
        self._machines = []
        self.start()

    def start(self):
        async def run(task_status):
            self.ingress = IngressProxy(self.port_file, self.exposed.get)
            await self.ingress.open()
            with anyio.CancelScope() as scope:
                task_status.started(scope)
                await self.ingress.run()

        self._running, self._scope = self._portal.start_task(run)
        self.port = urlsplit(self.ingress.url("a")).port

    def stop(self):
        self.call(self._scope.cancel)
        self._running.result(DEADLINE_S)

    def expose(self, handler=web):
        label, machine = new_label(), FakeMachine(Server(handler))
        self.exposed[label] = machine, 3000
        self._machines.append(machine)
        return label, machine

    def host(self, label):
        return urlsplit(self.ingress.url(label)).netloc

    def connection(self, label):
        connected = socket.create_connection(("127.0.0.1", self.port), DEADLINE_S)
        self._wires.append(Connection(connected, self.host(label)))
        return self._wires[-1]

    def close(self):
        self.stop()
        for each in self._wires + [machine.server for machine in self._machines]:
            each.close()
        assert all(each.fileno() < 0 for machine in self._machines for each in machine.tracked)


@pytest.fixture
def door(portal, tmp_path, faults):
    door = Door(portal, tmp_path / "port")
    yield door
    door.close()


def test_request_wakes_the_machine_and_reaches_its_localhost(door):
    label, machine = door.expose()
    assert door.ingress.url(label) == f"http://{label}.localhost:{door.port}/"
    connection = door.connection(label)
    assert [connection.ask().body, connection.ask("PUT /a", body=b"data").body] == [b"ok", b"ok"]
    assert machine.calls == ["wake", (3000, True), "wake"]
    assert machine.server.requests[1].raw + b"data" == request(
        connection.host, "PUT /a", body=b"data"
    )


@pytest.mark.parametrize(
    "host", ["{}", "{}.example.com", "a.{}.localhost", "0{}.localhost", "localhost", "127.0.0.1"]
)
def test_any_other_host_finds_nothing_and_wakes_nothing(door, host):
    label, machine = door.expose()
    assert door.connection(label).ask(host=host.format(label)).status == 404
    assert machine.calls == []
    connection = door.connection(label)
    assert [connection.ask().status, connection.ask(host=host.format(label)).status] == [200, 404]


def test_request_without_a_host_or_for_a_proxy_is_refused(door):
    label, machine = door.expose()
    assert door.connection(label).send(b"GET / HTTP/1.0\r\n\r\n").message().status == 404
    assert door.connection(label).ask("CONNECT example.com:443").status == 400
    assert machine.calls == []


def test_each_request_of_a_connection_goes_to_the_machine_that_it_names(door):
    (first, one), (second, other) = door.expose(), door.expose()
    connection = door.connection(first)
    for number, label in enumerate((first, second, first)):
        assert connection.ask(f"GET /{number}", host=door.host(label)).status == 200
    assert (one.server.lines, other.server.lines) == (["GET /0", "GET /2"], ["GET /1"])


def test_cookie_cannot_be_set_for_other_names(door):
    label, machine = door.expose(None)
    connection = door.connection(label)
    connection.send(request(connection.host))
    machine.server.accept().send(
        b"HTTP/1.1 204 None\r\nSet-Cookie: a=1; Domain=localhost; Path=/\r\n"
        b"set-cookie: domain=2;\tDOMAIN = .localhost;domain=localhost\r\nX-A: b; Domain=c\r\n\r\n"
    )
    answer = connection.message()
    assert answer.all("set-cookie") == ["a=1; Path=/", "domain=2"]
    assert answer.all("x-a") == ["b; Domain=c"]


def test_websocket_works_until_its_port_is_withdrawn(door):
    (gone, _), (staying, _) = door.expose(), door.expose()
    cut, kept = door.connection(gone), door.connection(staying)
    for connection in (cut, kept):
        assert connection.ask("GET /", *UPGRADE).status == 101
        assert connection.echoes()
    del door.exposed[gone]
    door.call(door.ingress.review)
    assert cut.is_cut()
    assert kept.echoes()
    assert door.connection(gone).ask().status == 404


def test_port_on_which_nothing_listens_says_so(door):
    label, machine = door.expose()
    machine.outage = OutageError("nothing listens")
    answer = door.connection(label).ask()
    assert (answer.status, answer.body) == (502, b"firecell: nothing listens.\n")


def test_connections_are_capped(door, monkeypatch):
    monkeypatch.setattr(ingress, "MAX_CONNECTIONS", 1)
    label, _ = door.expose()
    connection = door.connection(label)
    assert connection.ask().status == 200
    assert door.connection(label).rest() == b""
    assert connection.ask().status == 200


def test_strangers_make_room_and_one_machine_cannot_have_it_all(door, monkeypatch):
    monkeypatch.setattr(ingress, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(ingress, "MAX_CONNECTIONS_PER_MACHINE", 1)
    (first, _), (second, _) = door.expose(), door.expose()
    stranger, known = door.connection(first), door.connection(first)
    assert [known.ask().status, known.ask().status] == [200, 200]
    turned_away = door.connection(first)
    assert turned_away.ask().status == 502
    assert stranger.is_cut()
    turned_away.close()
    assert door.connection(second).ask().status == 200


def test_one_tenant_cannot_have_every_connection(door, monkeypatch):
    monkeypatch.setattr(ingress, "MAX_CONNECTIONS_PER_TENANT", 1)
    (first, _), (second, _), (third, foreign) = door.expose(), door.expose(), door.expose()
    foreign.tenant = "another"
    assert [door.connection(label).ask().status for label in (first, second, third)] == [
        200,
        502,
        200,
    ]


def test_a_page_never_tells_another_site_its_name(door):
    label, machine = door.expose(None)
    connection = door.connection(label)
    connection.send(request(connection.host))
    machine.server.accept().send(b"HTTP/1.1 204 None\r\nReferrer-Policy: unsafe-url\r\n\r\n")
    assert connection.message().all("referrer-policy") == ["same-origin"]


def test_client_that_names_no_port_is_cut_sooner(door, monkeypatch):
    label, _ = door.expose()
    monkeypatch.setattr(ingress, "FIRST_REQUEST_TIMEOUT_S", 0.5)
    known = door.connection(label)
    assert known.ask().status == 200
    assert door.connection(label).is_cut()
    assert known.ask().status == 200


def test_url_outlives_a_restart(door):
    label, _ = door.expose()
    url = door.ingress.url(label)
    assert door.connection(label).ask("GET /", "Connection: close").status == 200
    door.stop()
    door.start()
    assert door.ingress.url(label) == url
    assert door.connection(label).ask().status == 200


@pytest.mark.parametrize("why", ["taken", "damaged"])
def test_another_port_is_found_when_the_last_cannot_be_used(door, why):
    label, _ = door.expose()
    door.stop()
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = squatter.getsockname()[1]
        door.port_file.write_bytes(b"%d" % taken if why == "taken" else b"\xff")
        door.start()
    assert int(door.port_file.read_bytes()) == door.port != taken
    assert door.connection(label).ask().status == 200
