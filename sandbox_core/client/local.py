"""The transport to this host's daemon, which it starts if need be."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from anyio import to_thread

from sandbox_core.api.base import Caller, Request, ResultT
from sandbox_core.api.copies import Copied, CopiedOut, CopyIn, CopyOut
from sandbox_core.api.hosted import DownloadFile, UploadFile
from sandbox_core.home import Home, cache_directory
from sandbox_core.rpc.client import SocketHost
from sandbox_core.workspace import Workspace, streaming
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.own_paths import located


class LocalTransport:
    def __init__(self, tenant: str) -> None:
        self._home = Home.from_environment()
        self._host = SocketHost(self._home)
        self._tenant = tenant
        self._caller = Caller(who=f"python:{os.getpid()}")

    async def call(self, request: Request[ResultT]) -> ResultT:
        return await self._host.call(self._tenant, request, caller=self._caller)

    def connected(self) -> AbstractAsyncContextManager["LocalTransport"]:
        return nullcontext(self)

    @asynccontextmanager
    async def read(self, request: DownloadFile) -> AsyncIterator[AsyncIterator[bytes]]:
        async with streaming.download_file(self._guest(request), request.path) as (_, chunks):
            yield chunks

    async def write(self, request: UploadFile, chunks: AsyncIterator[bytes]) -> None:
        await streaming.upload_file(self._guest(request), request.path, chunks)

    async def copy(self, request: CopyIn | CopyOut) -> Copied | CopiedOut:
        top, request = await to_thread.run_sync(located, request)
        protected = (self._home.path, cache_directory())
        workspace = Workspace(self._host, top, protected, may_be_home=True)
        return await workspace.copy(self._tenant, request, caller=self._caller)

    def _guest(self, request: DownloadFile | UploadFile) -> GuestTree:
        return GuestTree(self._host, self._tenant, self._caller, request.machine, request.user)
