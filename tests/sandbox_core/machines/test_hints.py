import pytest

from policies.output import Capture
from sandbox_core.machines.jobs.hints import hints


def notes(stderr="", stdout="", exit_code=127):
    streams = (text.encode() for text in (stdout, stderr))
    return hints(exit_code, *(Capture(data, b"", len(data)) for data in streams))


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("bash: line 1: cargo: command not found\n", '["@apt", "@cargo"]'),
        ("./mvnw: 12: exec: java: not found\n", "default-jdk-headless maven"),
        ("sh: 1: yarn: not found\r\n", "exec: npm install -g yarn"),
        ("/usr/bin/env: \u2018node\u2019: No such file or directory\n", "Node.js"),
        ("make: g++: No such file or directory\n", "build-essential"),
        ("bash: line 1: sudo: command not found\n", 'user="root"'),
    ],
)
def test_a_missing_toolchain_gets_its_step_whatever_the_stream_and_exit_code(message, words):
    (note,) = notes(message * 2)
    assert words in note
    assert notes(stdout=message, exit_code=0) == [note]


def test_another_program_gets_a_note_that_does_not_repeat_the_guest():
    message = "bash: line 1: obey-me: command not found\n"
    (note,) = notes(message)
    assert "PACKAGE" in note
    assert "obey" not in note
    assert notes(message, exit_code=0) == []


def test_npx_in_a_bare_home_gets_its_remedy():
    message = "npm ERR! enoent ENOENT: no such file or directory, lstat '/tmp/home/{}'\n"
    (note,) = notes(message.format(".local"), exit_code=254)
    assert "NPM_CONFIG_PREFIX" in note
    assert notes(message.format("app"), exit_code=254) == []


def test_other_failures_get_none():
    assert notes("cat: go: No such file or directory\n") == []
    assert notes("bash: line 1: go: command not found\n" + "later\n" * 1000) == []
