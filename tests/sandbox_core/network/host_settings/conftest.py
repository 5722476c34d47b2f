import json
import os
import sys

import pytest

from sandbox_core.config import Config
from sandbox_core.home import Home
from sandbox_core.images.cache import Cache
from sandbox_core.network.host_settings import apt, read_host_settings


class Host:
    """A host with no settings but those that the test gives it."""

    def __init__(self, path, monkeypatch):
        self.path = path
        self.home = Home(path / "firecell")
        self.cache = Cache(path / "cache")
        self._monkeypatch = monkeypatch
        self.home.create()
        for name in list(os.environ):
            if not name.startswith(("FIRECELL_", "PYTEST_")):
                monkeypatch.delenv(name)
        self.set(HOME=path, PATH=path / "bin", PIP_CONFIG_FILE=os.devnull)
        monkeypatch.setattr(apt, "HOST_APT_DIRECTORY", path / "apt")

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def program(self, name, code):
        self.write(f"bin/{name}", f"#!{sys.executable} -S\n{code}\n").chmod(0o755)

    def npm_lists(self, settings):
        self.program("npm", f"print({json.dumps(settings)!r})")

    async def read(self, **config):
        """Unless `pip_index` is given as None, pip is not run, which saves most of the time."""
        config = {"pip_index": "https://index.example.com/simple", **config}
        return await read_host_settings(self.home, self.cache, Config(**config))


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path, monkeypatch)
