import socket
from contextlib import contextmanager

import pytest

from sandbox_core import Firecell
from tests.support.scripted_model import serve_model


def pytest_configure(config):
    for name in ("benchmark", "vcr"):  # Their plugins are switched off.
        config.addinivalue_line(
            "markers", f"{name}: on suites of langchain-tests that we do not run"
        )


def pytest_ignore_collect(config):
    """All of these are slow, and merely importing the frameworks takes seconds."""
    return "not slow" in config.option.markexpr or None


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name):
    """A framework's suite may name tests that it leaves out. CI would count an xfail as a skip."""
    return [] if name in getattr(collector.obj, "left_out", ()) else None


@pytest.fixture(scope="module")
def firecell(shared_home):
    """This process is a client of the shared home, and must leave no machine in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRECELL_HOME", str(shared_home.path))
        patch.delenv("FIRECELL_URL", raising=False)
        shared_home.cli("daemon", "start")
        before = shared_home.query("SELECT name FROM machines")
        yield Firecell()
        assert shared_home.query("SELECT name FROM machines") == before


@pytest.fixture
def scripted():
    """Starts a model, and gives it with the variables that lead Anthropic's client to it."""

    @contextmanager
    def start(*script):
        with serve_model(socket.create_server(("127.0.0.1", 0)), list(script)) as model:
            yield model, {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "none"}

    return start
