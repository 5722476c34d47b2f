import os

import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials.providers import reading

pytestmark = pytest.mark.anyio

SECRET = "hunter2-hunter2"
STATIC = {"provider": "static", "env": "API_KEY", "hosts": ["api.example.com"]}


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_file_as_editors_save_it(harness, tmp_path, ending, encoding):
    (tmp_path / "key").write_bytes((SECRET + ending).encode(encoding))
    issued = await harness.mint(STATIC | {"from_file": str(tmp_path / "key")})
    assert issued.fields == {"token": SECRET}


@pytest.mark.parametrize("source", [{"from_env": "KEPT"}, {"from_command": ["printenv", "KEPT"]}])
async def test_variable_and_command_are_read_each_time(harness, monkeypatch, source):
    for secret in (SECRET, SECRET.upper()):
        monkeypatch.setenv("KEPT", f"\ufeff{secret}\r\n")
        assert (await harness.mint(STATIC | source)).fields == {"token": secret}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.write_text("\n"), "is empty"),
        (lambda path: path.write_text(SECRET * 5000), "over 64 KiB"),
        (lambda path: path.write_bytes(SECRET.encode() + b"\xff"), "not UTF-8"),
        (lambda path: path.write_text(f"{SECRET}\nsecond line"), "line break"),
    ],
)
async def test_unusable_file(harness, tmp_path, make, expected):
    make(tmp_path / SECRET)
    with pytest.raises(ProviderError, match=f"{expected}.*operator") as caught:
        await harness.mint(STATIC | {"from_file": str(tmp_path / SECRET)})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"from_env": "hunter2_is_unset"}, "not set for the daemon"),
        ({"from_command": ["hunter2-is-no-program"]}, "run from_command by hand"),
        ({"from_command": ["yes", SECRET]}, "printed too much"),
        ({"from_command": ["sleep", "60"]}, "took over"),
        ({"from_command": ["printf", ""]}, "is empty"),
    ],
)
async def test_unusable_variable_or_command(harness, monkeypatch, source, expected):
    if expected == "took over":
        monkeypatch.setattr(reading, "COMMAND_TIMEOUT_S", 0.05)
    with pytest.raises(ProviderError, match=expected) as caught:
        await harness.mint(STATIC | source)
    assert "hunter2" not in str(caught.value)
