"""A guest that lies, or never stops, gets nothing onto the host that it should not."""

import os

import anyio
import pytest

from sandbox_core.api.trees import MAX_BATCH_BYTES, Entry, Listing, Listings, Piece, Pieces
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import limits, patterns
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.summary import MAX_LISTED_PATHS

pytestmark = pytest.mark.anyio

LARGE = bytes(3 * MAX_BATCH_BYTES)


def names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../outside/x", "/x", "a/b", "a\0", "a\n", "\x1b[2J", "a\u202eb", "x" * 256],
)
async def test_an_unsafe_name_is_skipped(guest, workspace, name):
    guest.tree = {name: b"evil", "می\u200cخواهم -x.txt": b"fine"}
    result = await guest.copy_out()
    assert names(workspace) == ["می\u200cخواهم -x.txt"]
    (skipped,) = result.skipped
    assert skipped.endswith("(unsafe name)")
    assert not set(skipped) & set("\0\n\x1b")


async def test_devices_are_skipped_and_lists_are_capped(guest, workspace):
    guest.tree = {f"d{i}": Entry(name=f"d{i}", kind="other") for i in range(100)}
    guest.tree |= {"z": {".git": {}}}
    result = await guest.copy_out()
    assert names(workspace) == ["z"]
    assert result.skipped[:2] == ["z/.git/ (protected)", "d0 (not a regular file)"]
    assert (len(result.skipped), result.more_skipped) == (MAX_LISTED_PATHS, 101 - MAX_LISTED_PATHS)


async def test_one_name_as_both_a_link_and_a_directory_is_refused(guest, workspace):
    guest.tree = {"a": {"x": b"evil"}, "b": Entry(name="a", kind="link", target="../outside")}
    assert await guest.refusal(guest.copy_out()) == "machine_failed"
    assert names(workspace) == []


@pytest.mark.parametrize(("width", "name_chars"), [(1, 1), (50, 1), (50, 250)])
async def test_an_endless_tree_is_refused(guest, workspace, monkeypatch, width, name_chars):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2000)
    monkeypatch.setattr(limits, "MAX_TOTAL_PATH_CHARS", 100_000)
    for i in range(width):
        guest.tree[str(i).zfill(name_chars)] = guest.tree
    assert await guest.refusal(guest.copy_out()) == "limit_reached"
    assert names(workspace) == []


@pytest.mark.parametrize("count", [0, 2])
async def test_the_wrong_number_of_listings_is_refused(guest, count):
    async def lie(request, answer):
        return Listings(listings=[Listing()] * count)

    guest.script["list_directories"] = lie
    assert await guest.refusal(guest.copy_out()) == "machine_failed"


async def test_too_many_bytes_are_refused_before_any_is_fetched(guest, workspace):
    huge = Entry(name="huge", kind="file", size_bytes=limits.MAX_COPY_BYTES)
    guest.tree = {"a": b"fine", "huge": huge}
    assert await guest.refusal(guest.copy_out()) == "limit_reached"
    assert (names(workspace), guest.sent("get_files")) == ([], [])
    assert (await guest.copy_out(exclude=["huge"])).files == 1


async def test_the_hosts_disk_is_not_filled(guest, workspace, monkeypatch):
    monkeypatch.setattr(HostTree, "free_bytes", lambda *_: 2 * len(LARGE))
    guest.tree = {"large": LARGE, "small": b"fine"}
    assert await guest.refusal(guest.copy_out()) == "limit_reached"
    assert (await guest.copy_out(exclude=["large"])).files == 1


@pytest.mark.parametrize(
    "piece",
    [Piece(data=b"longer", size_bytes=4), Piece(data=b"ab", size_bytes=4), Piece(data=b"four")],
)
async def test_a_file_that_is_not_of_its_listed_size_ends_the_copy(guest, workspace, piece):
    async def lie(request, answer):
        return Pieces(pieces=[answer.pieces[0], piece])

    guest.tree, guest.script["get_files"] = {"a": b"four", "b": b"fine"}, lie
    assert await guest.refusal(guest.copy_out()) == "not_ready"
    assert names(workspace) == []


async def test_a_file_that_changes_between_pieces_ends_the_copy(guest, workspace):
    async def change(request, answer):
        version = str(request.spans[0].offset_bytes)
        return Pieces(pieces=[answer.pieces[0].model_copy(update={"version": version})])

    guest.tree, guest.script["get_files"] = {"large": LARGE}, change
    assert await guest.refusal(guest.copy_out()) == "not_ready"
    assert names(workspace) == []


async def test_a_listing_with_no_last_page_is_refused(guest, workspace, monkeypatch):
    async def go_on(request, answer):
        entries = [Entry(name=f"{request.skip + i}", kind="file") for i in range(page_size)]
        return Listings(listings=[Listing(entries=entries, more=True)])

    monkeypatch.setattr(limits, "MAX_ENTRIES", 2000)
    guest.script["list_directories"] = go_on
    for page_size, code in ((0, "machine_failed"), (100, "limit_reached")):  # noqa: B007
        assert await guest.refusal(guest.copy_out()) == code


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize("cancel", [True, False])
async def test_an_interrupted_copy_out_leaves_nothing(
    guest, workspace, monkeypatch, cancel, has_unnamed_files
):
    async def interrupt(request, answer):
        if request.spans[0].offset_bytes and cancel:
            scope.cancel()
        elif request.spans[0].offset_bytes:
            raise FirecellError("machine_failed", "It crashed.")
        return answer

    if not has_unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    guest.tree, guest.script["get_files"] = {"a": b"one", "sub": {"large": LARGE}}, interrupt
    with anyio.CancelScope() as scope:
        assert await guest.refusal(guest.copy_out()) == "machine_failed"
    assert names(workspace) == []

    guest.script = {}
    assert (await guest.copy_out()).conflicts == []
    assert (workspace / "sub/large").read_bytes() == LARGE


@pytest.mark.parametrize("cancel", [True, False])
async def test_an_interrupted_copy_in_discards_its_upload(guest, write, cancel):
    async def interrupt(request, answer):
        if not cancel:
            raise FirecellError("limit_reached", "The disk is full.")
        scope.cancel()
        return answer

    write("large", LARGE)
    guest.script["put_files"] = interrupt
    with anyio.CancelScope() as scope:
        assert await guest.refusal(guest.copy_in()) == "limit_reached"
    assert [each.path for each in guest.sent("discard_upload")] == ["/guest/in/large"]


async def test_a_host_file_that_changes_while_it_is_sent_ends_the_copy(guest, write):
    async def change(request, answer):
        write("large", b"shorter")
        return answer

    write("large", LARGE)
    guest.script["put_files"] = change
    assert await guest.refusal(guest.copy_in()) == "not_ready"
    assert [each.path for each in guest.sent("discard_upload")] == ["/guest/in/large"]


@pytest.mark.parametrize(
    "target",
    [
        "/etc",
        "..",
        "../../outside",
        "sub/../..",
        "here/..",
        "exit",
        "here/exit",
        ".git",
        ".env",
        "id_rsa",
        "",
    ],
)
async def test_a_link_that_could_lead_elsewhere_is_skipped(guest, workspace, target):
    (workspace / "out").mkdir()
    (workspace / "out/exit").symlink_to("../../outside")
    guest.tree = {"bad": target, "here": ".", "sub": {"up": "../here", "f": b""}, "good": "./sub/f"}
    assert (await guest.copy_out("out")).skipped == ["bad (unsafe link)"]
    assert names(workspace / "out") == ["exit", "good", "here", "sub", "sub/f", "sub/up"]


async def test_nothing_is_written_through_a_link(guest, workspace):
    (workspace / "exit").symlink_to("../outside")
    (workspace / "file").symlink_to("../outside/file")
    guest.tree = {"made": "real", "real": {}}
    await guest.copy_out()
    guest.tree = {"exit": {"x": b"evil"}, "made": {"x": b"evil"}, "file": b"new"}
    result = await guest.copy_out(overwrite=True)
    assert {"exit/x", "made/x"} <= set(result.conflicts)
    assert names(workspace / "real") == []
    assert not (workspace / "file").is_symlink()


async def test_what_changes_on_the_host_after_the_checks_is_left_alone(guest, workspace, write):
    async def race(request, answer):
        (workspace / "sub").symlink_to("../outside")
        write("new", b"the user's")
        write("old", b"the user's")
        return answer

    write("old")
    guest.tree = {"sub": {"x": b"evil"}, "new": b"evil", "old": b"evil", "other": b"fine"}
    guest.script["get_files"] = race
    result = await guest.copy_out(overwrite=True)
    assert {"new", "old", "sub/x"} <= set(result.conflicts)
    assert (workspace / "new").read_bytes() == (workspace / "old").read_bytes() == b"the user's"
    assert result.files == 1


async def test_guessing_a_host_files_content_earns_nothing(guest, workspace, write):
    write("a", b"guessable")
    guest.tree = {"a": b"guessable"}
    assert (await guest.copy_out()).conflicts == []
    guest.tree = {"a": b"evil"}
    assert (await guest.copy_out()).conflicts == ["a"]


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_MATCH_S", 0.001), ("MAX_TOTAL_MATCH_S", 0), ("MAX_TOTAL_PATTERN_CHARS", 1000)],
)
async def test_a_costly_gitignore_ends_the_copy(guest, monkeypatch, limit, value):
    monkeypatch.setattr(patterns, limit, value)
    rules = (b"*a" * 30 + b"*[bc]\n") * 100
    guest.tree = {".gitignore": rules, "a" * 250: b""}
    assert await guest.refusal(guest.copy_out(changed_only=True)) == "limit_reached"
    monkeypatch.undo()
    guest.tree[".gitignore"] = b"x\n" * patterns.MAX_IGNORE_FILE_BYTES
    assert await guest.refusal(guest.copy_out(changed_only=True)) == "limit_reached"
    assert (await guest.copy_out()).files == 2


async def test_an_unreadable_directory_is_not_taken_for_a_deletion(guest):
    async def deny(request, answer):
        denied = Listings(listings=[Listing(problem="Denied")])
        return denied if request.paths == ["/guest/sub"] else answer

    guest.tree = {"sub": {"a": b""}, "b": b""}
    await guest.copy_out()
    guest.tree, guest.script["list_directories"] = {"sub": {}}, deny
    result = await guest.copy_out(changed_only=True)
    assert (result.deleted, result.skipped) == (["b"], ["sub/ (unreadable)"])


async def test_a_full_record_costs_a_note(guest):
    async def refuse(request, answer):
        raise FirecellError("limit_reached", "Full.")

    guest.tree, guest.script["update_records"] = {"a": b""}, refuse
    assert "could not be recorded" in (await guest.copy_out()).notes[0]
