"""What copy_in would send, as an archive for a server. So no secret even leaves this host."""

import os
import tarfile
from contextlib import ExitStack
from typing import IO

from anyio import from_thread

from sandbox_core.api.copies import CopyIn
from sandbox_core.api.trees import Part
from sandbox_core.workspace.copy_in.copy import find_on_host, unreadable_repository
from sandbox_core.workspace.copy_in.scan import HostScan
from sandbox_core.workspace.copy_in.source_file import SourceFile
from sandbox_core.workspace.git.command import GitError
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.paths import joined
from sandbox_core.workspace.streaming import kinds_differ
from sandbox_core.workspace.summary import CopySummary


def pack(request: CopyIn, tree: HostTree, summary: CopySummary, archive: IO[bytes]) -> str:
    """Blocks. Returns the machine's directory to unpack it in."""
    source, is_directory = find_on_host(tree, request.source)
    parent, summary.source_name = os.path.split(request.destination.rstrip("/"))
    if not is_directory and summary.source_name in ("", ".", ".."):
        raise kinds_differ()
    with ExitStack() as resources:
        scan = HostScan(tree, source, request.destination, summary, resources)
        try:
            if is_directory:
                scan.whole_tree(request)
            else:
                scan.one_file()
        except GitError:
            raise unreadable_repository() from None
        files, directories = list(scan.files), list(scan.empty_directories)
        for git_directory, its_files in scan.repositories.items():
            files += its_files
            directories += [(*git_directory, name) for name in ("objects", "refs")]
        for path in directories:
            member = tarfile.TarInfo(joined(path) or ".")
            member.type = tarfile.DIRTYPE
            archive.write(_header(member))
        for file in files:
            _add(archive, joined(file.path) or summary.source_name, file)
    archive.write(bytes(2 * tarfile.BLOCKSIZE))
    return request.destination if is_directory else parent or "."


def _header(member: tarfile.TarInfo) -> bytes:
    """In this format its length depends only on the names."""
    return member.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _add(archive: IO[bytes], name: str, file: SourceFile) -> None:
    """The header is written again at the end, since scrubbing changes a file's size."""
    member, start = tarfile.TarInfo(name), archive.tell()
    for part, _ in file.parts(Part(path=name)):
        from_thread.check_cancelled()
        if part.offset_bytes == 0:
            member.type = tarfile.SYMTYPE if part.kind == "link" else tarfile.REGTYPE
            member.linkname, member.mode = part.target, part.mode
            member.mtime = (part.mtime_ns or 0) // 10**9
            archive.write(_header(member))
        member.size += archive.write(part.data)
    archive.write(bytes(-member.size % tarfile.BLOCKSIZE))
    archive.seek(start)
    archive.write(_header(member))
    archive.seek(0, os.SEEK_END)
