"""A scripted guest, which can say what no sound one would. The end-to-end tests use real ones."""

import hashlib

import pytest

from sandbox_core.api import Result, trees
from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.errors import FirecellError
from sandbox_core.workspace import Workspace

ROOT = "/guest"


class ScriptedGuest:
    """`tree` holds bytes for a file, text for a link, a dict for a directory, or else an Entry.

    `script` maps an operation to an async function of the request and the honest answer.
    """

    def __init__(self, workspace):
        self.tree = {}
        self.script = {}
        self.stored = trees.CopyRecords(records={})
        self.requests = []
        self.workspace = Workspace(self, workspace, [workspace / "state" / "firecell"])

    async def copy_in(self, source=".", **arguments):
        request = CopyIn(machine="m", source=source, destination=f"{ROOT}/in", **arguments)
        return await self.workspace.copy("local", request)

    async def copy_out(self, destination=".", source=ROOT, **arguments):
        request = CopyOut(machine="m", source=source, destination=destination, **arguments)
        return await self.workspace.copy("local", request)

    async def refusal(self, copy):
        with pytest.raises(FirecellError) as caught:
            await copy
        return caught.value.code

    def sent(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def received(self):
        parts = [part for request in self.sent("put_files") for part in request.parts]
        return {p.path.removeprefix(f"{ROOT}/in/"): p.data for p in parts if p.kind != "directory"}

    async def call(self, tenant, request, progress=ignore_progress, caller=None):
        self.requests.append(request)
        answer = self._answer(request)
        if request.operation in self.script:
            return await self.script[request.operation](request, answer)
        return answer

    def _answer(self, request):
        match request:
            case trees.BeginCopy():
                return trees.Begun(machine_id="1", generation="1")
            case trees.StatPath(path=path):
                node = self._find(path)
                return trees.PathStatus(path=path, entry=None if node is None else entry("", node))
            case trees.ListDirectories(paths=paths):
                directories = [self._find(path) or {} for path in paths]
                listed = [[entry(*each) for each in d.items()] for d in directories]
                return trees.Listings(listings=[trees.Listing(entries=each) for each in listed])
            case trees.DigestFiles(paths=paths):
                digests = [hashlib.sha256(self._content(path)).hexdigest() for path in paths]
                return trees.Digests(digests=digests)
            case trees.GetFiles(spans=spans):
                return trees.Pieces(pieces=[self._piece(span) for span in spans])
            case trees.GetRecords():
                return self.stored
            case trees.UpdateRecords():
                self.stored = trees.CopyRecords(
                    records=updated(self.stored.records, request.records),
                    deliveries=updated(self.stored.deliveries, request.deliveries),
                )
        return Result()

    def _piece(self, span):
        content = self._content(span.path)
        data = content[span.offset_bytes : span.offset_bytes + span.length_bytes]
        return trees.Piece(data=data, size_bytes=len(content))

    def _content(self, path):
        node = self._find(path)
        return node if isinstance(node, bytes) else b""

    def _find(self, path):
        node = self.tree
        for name in path.split("/")[2:]:
            node = node.get(name) if isinstance(node, dict) else None
        return node


def updated(records, changes):
    return {key: value for key, value in (records | changes).items() if value is not None}


def entry(name, node):
    match node:
        case bytes():
            return trees.Entry(name=name, kind="file", size_bytes=len(node))
        case str():
            return trees.Entry(name=name, kind="link", target=node)
        case dict():
            return trees.Entry(name=name, kind="directory")
    return node


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "workspace").mkdir()
    yield tmp_path / "workspace"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["outside", "workspace"]
    assert not list((tmp_path / "outside").iterdir())
    assert not list(tmp_path.rglob(".firecell-*"))


@pytest.fixture
def guest(workspace):
    return ScriptedGuest(workspace)


@pytest.fixture
def write(workspace):
    def write(path, content=b"host"):
        (workspace / path).parent.mkdir(parents=True, exist_ok=True)
        (workspace / path).write_bytes(content)

    return write
