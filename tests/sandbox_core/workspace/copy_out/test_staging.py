"""A host file is replaced only if it is still the one that was judged."""

import io
import os
from contextlib import closing

import pytest
from anyio import to_thread

from sandbox_core.workspace.copy_out.staging import place_file
from sandbox_core.workspace.host_tree import HostTree


@pytest.mark.anyio
@pytest.mark.parametrize("existed", [True, False])
@pytest.mark.parametrize("user_saves", [True, False])
async def test_a_save_just_after_the_last_look_is_kept(tmp_path, monkeypatch, existed, user_saves):
    path, look = tmp_path / "notes", os.stat
    if existed:
        path.write_text("old")

    def look_and_then_save(name, **options):
        try:
            return look(name, **options)
        finally:
            if name == "notes" and user_saves:
                path.write_text("the user's")

    with closing(HostTree(tmp_path, ())) as tree:
        expected = tree.status(("notes",))
        monkeypatch.setattr(os, "stat", look_and_then_save)
        content = io.BytesIO(b"the guest's")
        placed = await to_thread.run_sync(place_file, tree, ("notes",), content, False, expected)
    assert (placed is None) == user_saves
    assert path.read_text() == ("the user's" if user_saves else "the guest's")
    assert os.listdir(tmp_path) == ["notes"]
