"""The endpoints whose bodies are files or tar archives."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.types import Send

from mcp_server.http.auth.principal import Principal
from mcp_server.http.exchanges import check_length, until_hung_up
from mcp_server.http.front import Front
from mcp_server.http.problems import json_response
from mcp_server.http.tenant_host import TenantHost
from sandbox_core.api import hosted
from sandbox_core.api.files import FileSize
from sandbox_core.concurrency.progress import ignore_progress
from sandbox_core.workspace import streaming
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.tar import tar_in, tar_out

TAR = "application/x-tar"
BYTES = "application/octet-stream"
_CHUNK_BYTES = 256 * 1024


async def upload_file(
    front: Front, request: hosted.UploadFile, http: Request, send: Send, principal: Principal
) -> None:
    _check_upload(http)
    with front.allowances.hold(principal, "streams"):
        guest, _ = await TenantHost(front, principal).begin_copy(
            "copy_in", request.machine, request.user, "", request.path, "file"
        )
        async with guest.ending():
            size_bytes = await streaming.upload_file(guest, request.path, http.stream())
    await json_response(FileSize(size_bytes=size_bytes))(http.scope, http.receive, send)


async def download_file(
    front: Front, request: hosted.DownloadFile, http: Request, send: Send, principal: Principal
) -> None:
    async def download() -> None:
        guest, _ = await TenantHost(front, principal).begin_copy(
            "copy_out", request.machine, request.user, request.path, "", "file"
        )
        async with guest.ending():
            size_bytes, chunks = await streaming.open_file(guest, request.path)
            headers = {"content-type": BYTES, "content-length": str(size_bytes)}
            rest = await _send_most(send, chunks, headers)
        await send({"type": "http.response.body", "body": rest})

    with front.allowances.hold(principal, "streams"):
        await until_hung_up(http, download)


async def transfer(front: Front, http: Request, send: Send) -> None:
    """The URL stands in for the token of whoever asked for it, unless that has been revoked."""
    secret, kind = (
        http.path_params["secret"],
        hosted.OfferDownload if http.method == "GET" else hosted.OfferUpload,
    )
    found = front.transfers.find(secret, kind)
    request, principal = found.request, found.principal

    async def begin() -> GuestTree:
        guest, _ = await TenantHost(front, principal).begin_copy(
            request.operation,
            request.machine,
            request.user,
            request.source,
            request.destination,
            "tar",
        )
        return guest

    async def download(request: hosted.OfferDownload) -> None:
        guest = await begin()
        async with guest.ending():
            packing = await tar_out.plan(
                guest, request.source, request.exclude, request.changed_only, ignore_progress
            )
            rest = await _send_most(send, packing.stream(), {"content-type": TAR})
        await send({"type": "http.response.body", "body": rest})

    async def carry_out() -> None:
        with front.allowances.hold(principal, "streams"):
            front.transfers.use(secret, kind)  # Not before, so that a 429 can be tried again.
            if isinstance(request, hosted.OfferDownload):
                return await until_hung_up(http, partial(download, request))
            _check_upload(http)
            guest = await begin()
            async with guest.ending():
                copied = await tar_in.unpack(
                    guest, request.destination, request.exclude, http.stream(), request.overwrite
                )
        return await json_response(copied)(http.scope, http.receive, send)

    await front.admission.check(principal)
    await front.admission.run(http, principal, carry_out)


def _check_upload(http: Request) -> None:
    check_length(http.headers.get("content-length", 0), MAX_COPY_BYTES, "Send less at once.")


async def _send_most(send: Send, chunks: AsyncGenerator[bytes], headers: dict[str, str]) -> bytes:
    """Return the end, since a client that has it hangs up, which would cancel what is left."""
    # A browser must never take a guest's bytes for a page of this origin.
    headers = {**headers, "content-disposition": "attachment"}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": encoded})
    held = bytearray()
    async with aclosing(chunks):
        async for chunk in chunks:
            held += chunk
            while len(held) > _CHUNK_BYTES:
                body = bytes(held[:_CHUNK_BYTES])
                del held[:_CHUNK_BYTES]
                await send({"type": "http.response.body", "body": body, "more_body": True})
    return bytes(held)
