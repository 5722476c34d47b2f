"""GET and POST /files. Each file is a copy, as on the REST route `file`."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import ExitStack

from python_multipart.multipart import parse_options_header

from mcp_server.http.copies import BYTES, check_upload, send_most
from mcp_server.http.e2b.envd import bodies
from mcp_server.http.e2b.envd.connect import Json
from mcp_server.http.e2b.envd.exchange import Exchange
from mcp_server.http.e2b.envd.filesystem import METADATA_PREFIX
from mcp_server.http.exchanges import until_hung_up
from sandbox_core.api import hosted, paths
from sandbox_core.api.trees import MAX_BATCH_BYTES
from sandbox_core.errors import invalid_argument
from sandbox_core.workspace import streaming

_METADATA_HEADER = "x-metadata-"


def _checked(exchange: Exchange, path: str) -> str:
    if not path:
        raise invalid_argument("Give the file's `path`.")
    arguments = {"machine": exchange.sandbox.name, **exchange.where(path)}
    return hosted.DownloadFile.parse(arguments).path


async def download(exchange: Exchange) -> None:
    path = _checked(exchange, exchange.http.query_params.get("path", ""))

    async def work() -> bytes:
        async with streaming.download_file(exchange.files(), path) as (size_bytes, chunks):
            with ExitStack() as held:
                # Programs read dozens of small files at once, and each is no more than a call.
                if size_bytes > MAX_BATCH_BYTES:
                    held.enter_context(exchange.hold("streams"))
                headers = {"content-type": BYTES, "content-length": str(size_bytes)}
                return await send_most(exchange.send, chunks, headers)

    async with exchange.calling():
        rest = await until_hung_up(exchange.http, work)
    await exchange.send({"type": "http.response.body", "body": rest})


async def upload(exchange: Exchange) -> None:
    check_upload(exchange.http)
    headers = exchange.http.headers
    metadata = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    async with exchange.calling():
        with ExitStack() as held:
            size_bytes = int(headers.get("content-length", MAX_BATCH_BYTES + 1))
            if size_bytes > MAX_BATCH_BYTES or "content-encoding" in headers:
                held.enter_context(exchange.hold("streams"))
            written = [await _write(exchange, *file, metadata) async for file in _files(exchange)]
    await exchange.reply(written)


async def _files(exchange: Exchange) -> AsyncIterator[tuple[str, bodies.Chunks]]:
    headers, path = exchange.http.headers, exchange.http.query_params.get("path", "")
    body = bodies.limited(exchange.http.stream())
    match headers.get("content-encoding", "identity").lower():
        case "gzip":
            body = bodies.limited(bodies.gunzipped(body))
        case other if other != "identity":
            raise invalid_argument("Send the body as it is, or compressed by gzip.")
    media_type, parameters = parse_options_header(headers.get("content-type"))
    if media_type == BYTES.encode():
        yield path, body
    elif media_type == b"multipart/form-data" and parameters.get(b"boundary"):
        async for name, content in bodies.Form(body, parameters[b"boundary"]).files():
            yield path or name, content
    else:
        raise invalid_argument(f"Send the body as {BYTES} or multipart/form-data.")


async def _write(
    exchange: Exchange, given: str, content: bodies.Chunks, metadata: dict[str, str]
) -> Json:
    guest, path = exchange.files(), _checked(exchange, given)
    attributes = {METADATA_PREFIX + name: value for name, value in metadata.items()}
    # Bad metadata is refused before anything is written.
    labelling = {"path": path, "user": exchange.user, "attributes": attributes}
    paths.SetAttributes.parse({"machine": exchange.sandbox.name, **labelling})
    await streaming.upload_file(guest, path, content)
    if attributes:
        await exchange.call(paths.SetAttributes, **labelling)
    path = posixpath.normpath(path) if path.startswith("/") else (await guest.status(path)).path
    return {"name": posixpath.basename(path), "type": "file", "path": path, "metadata": metadata}
