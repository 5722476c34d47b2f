"""The examples, on real machines. The model's side is scripted, on loopback."""

import json
import socket

import pytest

from tests.support.examples import run_example
from tests.support.scripted_model import Call, serve_model

pytestmark = pytest.mark.slow


def test_migration_in_a_fork(shared_home):
    assert run_example(shared_home, "migration_in_a_fork.py").splitlines() == [
        "careless: 2 of 3 users are left in the copy",
        "careful: 3 of 3 users are left in the copy",
        "Applied careful. The original has 3 users.",
    ]


def test_best_of_three(shared_home):
    assert run_example(shared_home, "best_of_three.py").splitlines() == [
        *("first: 1 of 3", "second: 3 of 3", "third: 2 of 3"),
        "Kept second: from statistics import median",
    ]


def test_notebook(shared_home):
    assert run_example(shared_home, "notebook.py").splitlines() == [
        *("Mean: 286.25", "Without outliers, in a fork: 82"),
        *("A runaway cell: timed_out", "Rows in the original: 4"),
    ]


def test_fix_a_project(shared_home):
    assert run_example(shared_home, "fix_a_project.py").splitlines() == [
        *("Copied .gitignore prices.py test_prices.py", "The secret stayed here"),
        *("Tests pass: False", "Tests pass: True", "def total(prices):"),
    ]


def test_fleet(shared_home):
    assert run_example(shared_home, "fleet.py") == "15 machines found 239 primes up to 1500\n"


def test_claude_loop(shared_home):
    pytest.importorskip("anthropic")
    script = [
        Call("bash", {"command": "echo 42 > answer"}),
        Call("bash", {"command": "rm answer; false"}),
        Call("bash", {}),
        Call("bash", {"command": r"printf '\033[2J'; cat answer"}),
        lambda request: f"It is {json.loads(request.results[-1].text)['stdout'].strip()}.",
    ]
    with serve_model(socket.create_server(("127.0.0.1", 0)), script) as model:
        variables = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "none"}
        assert run_example(shared_home, "claude_loop.py", "Which?", **variables) == "It is 42.\n"
    assert [each.is_error for each in model.requests[-1].results] == [False, False, True, False]
