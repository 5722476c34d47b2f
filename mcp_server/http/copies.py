"""Copies on HTTP, where a body is a file, an archive or a bundle. No host path can be named."""

from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from starlette.requests import Request
from starlette.types import Send

from mcp_server.http.admission import Admission
from mcp_server.http.allowances import Allowances
from mcp_server.http.auth.principal import Principal
from mcp_server.http.exchanges import check_length, until_hung_up
from mcp_server.http.problems import json_response
from mcp_server.http.transfers import Offer, Transfers
from sandbox_core.api import Host, hosted
from sandbox_core.api.base import Result
from sandbox_core.api.files import FileSize
from sandbox_core.concurrency.progress import Progress
from sandbox_core.workspace import streaming
from sandbox_core.workspace.branch import bundle
from sandbox_core.workspace.guest_tree import GuestTree
from sandbox_core.workspace.limits import MAX_COPY_BYTES
from sandbox_core.workspace.summary import CopySummary
from sandbox_core.workspace.tar import tar_in, tar_out

TAR = "application/x-tar"
BYTES = "application/octet-stream"
_CHUNK_BYTES = 256 * 1024
_HOW_TO_UPLOAD = "Nothing is copied until: tar -C DIRECTORY -c . | curl -fsS -T - TRANSFER_URL"
_HOW_TO_DOWNLOAD = "Nothing is copied until: curl -fsS TRANSFER_URL | tar -x -C NEW_DIRECTORY"
_HOW_TO_FETCH = (
    "Nothing is copied until: curl -fsS -o work.bundle TRANSFER_URL && "
    "git fetch work.bundle {branch}:{branch}"
)
_Copy = Offer | hosted.UploadFile | hosted.DownloadFile


@dataclass(frozen=True)
class Copies:
    host: Host
    transfers: Transfers
    admission: Admission
    allowances: Allowances

    async def offer(self, principal: Principal, request: Offer, progress: Progress) -> Result:
        guest = self._guest(principal, request)
        await guest.begin(request.operation, request.source, request.destination, "transfer_url")
        principal = replace(principal, caller=guest.caller)
        account: Result
        if isinstance(request, hosted.OfferUpload):
            await tar_in.find_destination(guest, request.destination)
            account, how = CopySummary(progress).copied(), _HOW_TO_UPLOAD
        elif request.branch is not None:
            with self.allowances.hold(principal, "streams"):
                account = await bundle.describe(guest, request, request.branch, progress)
            how = _HOW_TO_FETCH.format(branch=request.branch)
        else:
            with self.allowances.hold(principal, "streams"):
                packing = await tar_out.plan(guest, request, progress)
            account, how = packing.account, _HOW_TO_DOWNLOAD
        url, expires_at = self.transfers.offer(principal, request)
        offer = {"transfer_url": url, "expires_at": datetime.fromtimestamp(int(expires_at), UTC)}
        fields = dict(account, notes=[how, *account.notes])
        return request.result_type().model_validate(fields | offer)

    async def upload_file(
        self, request: hosted.UploadFile, http: Request, send: Send, principal: Principal
    ) -> None:
        check_upload(http)
        with self.allowances.hold(principal, "streams"):
            guest = self._guest(principal, request)
            size_bytes = await streaming.upload_file(guest, request.path, http.stream())
        await json_response(FileSize(size_bytes=size_bytes))(http.scope, http.receive, send)

    async def download_file(
        self, request: hosted.DownloadFile, http: Request, send: Send, principal: Principal
    ) -> None:
        async def download() -> None:
            guest = self._guest(principal, request)
            async with streaming.download_file(guest, request.path) as (size_bytes, chunks):
                headers = {"content-type": BYTES, "content-length": str(size_bytes)}
                rest = await send_most(send, chunks, headers)
            await send({"type": "http.response.body", "body": rest})

        with self.allowances.hold(principal, "streams"):
            await until_hung_up(http, download)

    async def transfer(self, http: Request, send: Send) -> None:
        """The URL stands in for the token of whoever asked for it, unless that has been revoked."""
        secret = http.path_params["secret"]
        kind = hosted.OfferDownload if http.method == "GET" else hosted.OfferUpload
        found = self.transfers.find(secret, kind)
        request, principal = found.request, found.principal
        guest = self._guest(principal, request)
        copying = guest.copying(request.operation, request.source, request.destination, "tar")

        async def download(request: hosted.OfferDownload) -> None:
            async with copying:
                if request.branch is not None:
                    async with bundle.open_bundle(guest, request, request.branch) as chunks:
                        rest = await send_most(send, chunks, {"content-type": BYTES})
                else:
                    packing = await tar_out.plan(guest, request)
                    rest = await send_most(send, packing.stream(), {"content-type": TAR})
            await send({"type": "http.response.body", "body": rest})

        async def carry_out() -> None:
            with self.allowances.hold(principal, "streams"):
                self.transfers.use(secret, kind)  # Not before, so that a 429 can be tried again.
                if isinstance(request, hosted.OfferDownload):
                    return await until_hung_up(http, partial(download, request))
                check_upload(http)
                async with copying:
                    copied = await tar_in.unpack(guest, request, http.stream())
            return await json_response(copied)(http.scope, http.receive, send)

        await self.admission.check(principal)
        await self.admission.run(http, principal, carry_out)

    def _guest(self, principal: Principal, request: _Copy) -> GuestTree:
        tenant, caller = principal.tenant, principal.caller
        return GuestTree(self.host, tenant, caller, request.machine, request.user)


def check_upload(http: Request) -> None:
    check_length(http.headers.get("content-length", 0), MAX_COPY_BYTES, "Send less at once.")


async def send_most(send: Send, chunks: streaming.Chunks, headers: dict[str, str]) -> bytes:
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
