"""The console: static files, which hold nothing of any tenant's.

The page keeps its token in the tab's own storage and sends it as a header. With no cookie, there
is nothing that another site could make a browser send.
"""

from http import HTTPStatus
from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

from mcp_server.http.admission import Admission
from mcp_server.http.problems import HttpError

_SCRIPTS = (
    "changes",
    "console",
    "elements",
    "history",
    "machines",
    "output",
    "pane",
    "server",
    "timeline",
)
ASSETS = {
    **{f"{name}.js": "text/javascript" for name in _SCRIPTS},
    "console.css": "text/css",
    "icon.svg": "image/svg+xml",
}
# Trusted Types with no policy: the browser itself refuses to make markup from a string.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def read(name: str) -> bytes:
    """Blocks."""
    return (resources.files(__name__) / name).read_bytes()


async def page(admission: Admission, html: bytes, http: Request) -> Response:
    """Without a token it is a 401, whose body is the page that asks for one."""
    status, headers = HTTPStatus.OK, {"Content-Security-Policy": _POLICY}
    try:
        await admission.identify(http)
    except HttpError as error:
        status, headers = error.status, {**headers, **(error.headers or {})}
    return Response(html, status, headers, "text/html")
