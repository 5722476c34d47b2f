"""Which directory the copies of a stdio server may use.

A terminal's agent starts the server in its project. An editor starts it in the home directory, or
wherever the editor itself lives, and says what is open by MCP's roots or by a variable.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from anyio import to_thread
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from pydantic import ValidationError

from mcp_server.mcp import PROJECT_VARIABLE
from mcp_server.mcp.approval import calls_again
from sandbox_core.api import Host
from sandbox_core.api.copies import CopyIn, CopyOut
from sandbox_core.errors import policy_denied
from sandbox_core.home import holds_user_home
from sandbox_core.workspace import Workspace

# Cursor sets it by itself, to its window's folders with commas between them.
_CURSORS_VARIABLE = "WORKSPACE_FOLDER_PATHS"
_ROOTS_KEY = "roots"
_ROOTS_TIMEOUT_S = 10


class Workspaces:
    def __init__(self, host: Host, chosen: Path | None, protected: Sequence[Path]) -> None:
        """`chosen` is what the user gave as --workspace."""
        self._host = host
        self._protected = protected
        values = (os.environ.get(name, "") for name in (PROJECT_VARIABLE, _CURSORS_VARIABLE))
        named = [path for paths in values for path in re.split(",(?=/)", paths) if path]
        self._at_start = [*named, os.getcwd()]
        # Unless the client is one that names its project, somebody chose where to start us.
        if chosen is None and not named and not holds_user_home(Path.cwd()):
            chosen = Path.cwd()
        self._fixed = None if chosen is None else Workspace(host, chosen, protected)

    async def find(
        self,
        context: ServerRequestContext[Any],
        params: types.CallToolRequestParams,
        request: CopyIn | CopyOut,
    ) -> Workspace | types.InputRequiredResult:
        """The client is asked each time, since its user may have opened another project."""
        if self._fixed is not None:
            return self._fixed
        roots = await _ask_for_roots(context, params)
        if isinstance(roots, types.InputRequiredResult):
            return roots
        path = request.source if isinstance(request, CopyIn) else request.destination
        return await to_thread.run_sync(self._find_in, roots or self._at_start, Path(path))

    def _find_in(self, folders: Sequence[str], path: Path) -> Workspace:
        """A relative path is in the first project, and an absolute one in whichever holds it."""
        projects = [
            folder
            for folder in map(Path, folders)
            if folder.is_absolute() and os.path.isdir(folder) and not holds_user_home(folder)
        ]
        if not projects:
            raise policy_denied(
                "Copying is off, because the client has no project open on this host, and the "
                "home directory cannot be the workspace. Ask the user to open the project's "
                "folder, or to run `firecell install CLIENT --workspace PROJECT_DIRECTORY`. All "
                "other tools work."
            )
        project = next(filter(path.is_relative_to, projects), projects[0])
        return Workspace(self._host, project, self._protected)


async def _ask_for_roots(
    context: ServerRequestContext[Any], params: types.CallToolRequestParams
) -> list[str] | types.InputRequiredResult:
    """Their paths, or the result with which to have the client call again."""
    capabilities = context.session.client_capabilities
    if capabilities is None or capabilities.roots is None:
        return []
    answer: object = None
    if calls_again(context):
        answer = (params.input_responses or {}).get(_ROOTS_KEY)
        if answer is None:
            return types.InputRequiredResult(input_requests={_ROOTS_KEY: types.ListRootsRequest()})
    else:
        try:
            with anyio.move_on_after(_ROOTS_TIMEOUT_S), suppress(MCPError):
                answer = await context.session.send_request(
                    types.ListRootsRequest(), types.ListRootsResult
                )
        except ValidationError as error:
            # Cursor sends plain paths for URIs. The SDK refuses them, and quotes each.
            return [each["input"] for each in error.errors() if each["type"] == "url_parsing"]
    if not isinstance(answer, types.ListRootsResult):
        return []
    urls = (urlsplit(str(root.uri)) for root in answer.roots)
    return [unquote(url.path) for url in urls if not url.netloc]
