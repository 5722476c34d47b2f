"""The transport to this host's daemon, which it starts if need be."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext

from sandbox_core.api.base import Caller, Request, ResultT, User
from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.client.transport import check_read_size
from sandbox_core.home import Home
from sandbox_core.rpc.client import SocketHost
from sandbox_core.workspace import streaming
from sandbox_core.workspace.guest_tree import GuestTree


class LocalTransport:
    def __init__(self, tenant: str) -> None:
        self._host = SocketHost(Home.from_environment())
        self._tenant = tenant
        self._caller = Caller(who=f"python:{os.getpid()}")

    async def call(self, request: Request[ResultT]) -> ResultT:
        return await self._host.call(self._tenant, request, caller=self._caller)

    def connected(self) -> AbstractAsyncContextManager["LocalTransport"]:
        return nullcontext(self)

    async def read(self, machine: str, path: str, user: User) -> bytes:
        async with streaming.download_file(self._guest(machine, user), path) as (size, chunks):
            check_read_size(size)
            return b"".join([chunk async for chunk in chunks])

    async def write(self, machine: str, path: str, user: User, data: bytes) -> None:
        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(data), MAX_BATCH_BYTES):
                yield data[start : start + MAX_BATCH_BYTES]

        await streaming.upload_file(self._guest(machine, user), path, chunks())

    def _guest(self, machine: str, user: User) -> GuestTree:
        return GuestTree(self._host, self._tenant, self._caller, machine, user)
