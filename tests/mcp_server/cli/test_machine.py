"""What the machine commands do by themselves. The daemon's answers are scripted."""

import json

import pytest

from mcp_server.cli.machine.running import show_result
from mcp_server.cli.operator import Operator
from sandbox_core.api.jobs import JobResult
from sandbox_core.api.machines import MachineInfo
from sandbox_core.api.networks import EgressResult, NetworksResult
from sandbox_core.errors import FirecellError

CREATED = MachineInfo.model_construct(machine="db")


def job(**fields):
    usual = {"job": "job-1", "status": "exited", "exit_code": 0, "stdout": "", "stderr": ""}
    numbers = dict.fromkeys(("duration_ms", "next_stdout_offset", "next_stderr_offset"), 0)
    return JobResult(
        **usual | numbers | {"sanitized": {}, "effects": {}, "rolled_back": False} | fields
    )


@pytest.fixture(autouse=True)
def script(monkeypatch):
    """Takes the answers to give, and returns the list that the requests go into."""
    answers, requests = [], []

    def call(_operator, request, *_):
        requests.append(request)
        if isinstance(answer := answers.pop(0), BaseException):
            raise answer
        return answer

    monkeypatch.setattr(Operator, "call", call)
    return lambda *given: answers.extend(given) or requests


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("new My_Db", "`name` is not valid"),
        ("new --network a_b", "`networks.0` is not valid"),
        ("new --egress example.com/a", "has a path"),
        ("exec db --user a/b -- id", "`user` is not valid"),
        ("connect db", "needs a terminal"),
        ("egress db @pip --none", "either this or a list"),
        ("remove db", "Add --yes"),
        ("cp a b", "MACHINE:PATH"),
        ("cp db:a db:b", "MACHINE:PATH"),
        ("cp absent db:", "no absent on this host"),
        ("cp . db: --changed-only", "out of a machine"),
        ("cp db:a/. /", "all over your home"),
        ("fork db --count 0", "`count` is not valid"),
        ("checkpoint db --restore", "and a name"),
        ("checkpoint db a --restore", "Add --yes"),
        ("expose db --close", "a port too"),
    ],
)
def test_mistake_is_caught_before_any_call(firecell, script, command, cause):
    done = firecell("machine", *command.split())
    assert (bool(done.code), script()) == (True, [])
    assert cause in done.err


def test_cp_refuses_an_empty_path_a_secret_and_a_link(firecell, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "credentials").touch()
    (tmp_path / "report").symlink_to("conftest.py")
    for paths, cause in [
        (("", "db:"), "is empty"),
        (("db:a", ""), "is empty"),
        ((".aws/credentials", "db:"), "a secret"),
        (("db:report", "."), "conftest.py', give that"),
        (("db:a", "report/below"), "through a link"),
        (("db:a", "a" * 300), "too long"),
    ]:
        assert cause in firecell("machine", "cp", *paths).err
    assert script() == []


def test_service_is_created_and_joined(firecell, script):
    requests = script(CREATED, NetworksResult(machine="db", networks=["a"], peers=[]))
    done = firecell("machine", "new", "db", "--service", "--network", "A", "--json")
    assert [each.operation for each in requests] == ["create_service", "set_networks"]
    assert requests[1].networks == json.loads(done.out)["networks"] == ["a"]


def test_machine_that_cannot_join_is_destroyed(firecell, script):
    requests = script(CREATED, FirecellError("policy_denied", "No."), None)
    done = firecell("machine", "new", "--network", "a")
    assert (done.code, done.out, done.err) == (1, "", "firecell: No.")
    assert (requests[-1].operation, requests[-1].machine) == ("destroy_machine", "db")


def test_none_clears_the_list(firecell, script):
    requests = script(EgressResult(machine="db", egress=[]))
    assert firecell("machine", "egress", "db", "--none").out == ""
    assert requests[0].allow == []


def test_exec_says_what_was_denied(capsys):
    denial = {"host": "example.com", "rule": "a rule", "remedy": "A remedy."}
    effects = {"denials": [denial], "hosts_denied": ["example.com", "example.org"]}
    assert show_result(job(exit_code=7, effects=effects), is_in_a_line=True) == 7
    assert capsys.readouterr().err == (
        "\nfirecell: denied for example.com: a rule. A remedy.\n"
        "firecell: also denied: example.org\n"
    )


@pytest.mark.parametrize(
    ("status", "exit_code", "expected"),
    [("exited", 0, 0), ("exited", 256, 255), ("lost", None, 255), ("killed", 0, 255)],
)
def test_only_a_success_exits_with_zero(status, exit_code, expected):
    assert show_result(job(status=status, exit_code=exit_code), is_in_a_line=False) == expected
