import pytest

from sandbox_core.images import debian
from sandbox_core.system import programs

pytestmark = pytest.mark.anyio


async def test_a_build_is_one_step_however_many_stages_mmdebstrap_has(tmp_path, monkeypatch):
    stand_ins = {
        "mmdebstrap": 'echo "I: downloading packages..."; for last; do :; done; echo tar > "$last"',
        "sqfstar": 'for last; do :; done; /bin/cat > "$last"',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(programs, "SYSTEM_PATH", str(tmp_path))
    said = []

    async def progress(message):
        said.append(message)

    recipe = debian.Recipe("an image", "apt", ["bash"], [])
    await debian.build_disk(recipe, tmp_path / "disk", None, progress)
    assert said == ["Building an image"]
    assert (tmp_path / "disk").read_text() == "tar\n"
