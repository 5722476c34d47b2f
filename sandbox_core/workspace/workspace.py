"""A directory of the caller's, and the copies into it and out of it."""

import errno
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path

from anyio import to_thread

from sandbox_core.api.base import MODEL, Caller, Host
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.concurrency.progress import Progress, ignore_progress
from sandbox_core.errors import FirecellError, not_ready, policy_denied
from sandbox_core.home import holds_user_home
from sandbox_core.workspace.branch.copy import copy_to_branch
from sandbox_core.workspace.copy_in.copy import copy_in
from sandbox_core.workspace.copy_out.copy import copy_out
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.host_tree import HostTree
from sandbox_core.workspace.summary import CopySummary

_REMEDY = "Ask the user to start the server as `firecell mcp --workspace PROJECT_DIRECTORY`."


@asynccontextmanager
async def open_for_copy(
    open_tree: Callable[[], HostTree], summary: CopySummary
) -> AsyncIterator[HostTree]:
    try:
        with closing(await to_thread.run_sync(open_tree)) as tree:
            yield tree
    except OSError as error:
        # Only `strerror`: the exception's file name may be one that the guest chose.
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise FirecellError(
            "limit_reached" if full else "invalid_argument",
            f"The copy failed on the host: {error.strerror}. {summary.files} whole files were "
            "copied. Check the workspace's path, permissions and free space.",
        ) from error


class Workspace:
    """Carries out copies, to and from the machines of `host`.

    Nothing in a `protected` directory is read or written, even if it lies in the workspace.
    """

    def __init__(
        self, host: Host, workspace: Path, protected: Sequence[Path], *, may_be_home: bool = False
    ) -> None:
        """`may_be_home` is for a person, who chooses each path themselves."""
        self._may_be_home = may_be_home
        self._host = host
        # Resolved once, so that a link which changes later cannot move the workspace.
        self._workspace = Path(os.path.realpath(workspace))
        self._protected = [Path(os.path.realpath(path)) for path in protected]

    async def copy(
        self,
        tenant: str,
        request: CopyIn | CopyOut,
        progress: Progress = ignore_progress,
        caller: Caller = MODEL,
    ) -> Copied | CopiedOut:
        guest = GuestTree(self._host, tenant, caller, request.machine, request.user)
        summary = CopySummary(progress)
        paths = request.source, request.destination
        async with (
            open_for_copy(self._open, summary) as tree,
            guest.copying(request.operation, *paths, "workspace"),
        ):
            if isinstance(request, CopyIn):
                return await copy_in(request, tree, guest, summary)
            if request.branch is not None:
                return await copy_to_branch(request, request.branch, tree, guest, summary)
            return await copy_out(request, tree, guest, summary)

    def _open(self) -> HostTree:
        if holds_user_home(self._workspace) and not self._may_be_home:
            raise policy_denied(
                f"Copying is off, because the workspace ({self._workspace}) is or holds the "
                f"user's home directory. {_REMEDY} All other tools work."
            )
        try:
            return HostTree(self._workspace, self._protected)
        except OSError as error:
            raise not_ready(
                f"Cannot open the workspace {self._workspace}: {error.strerror}. {_REMEDY}"
            ) from error
