"""Requests as botocore makes them, and as the proxy passes them on."""

import http.client
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import botocore.session
import h11
from botocore.config import Config

from sandbox_core.network.injection import sigv4
from sandbox_core.network.messages import host_header, read_head

PLACEHOLDER = "firecell_" + "0123456789abcdef" * 2
DUMMY = {"access_key_id": PLACEHOLDER, "secret_access_key": "dummy"}


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    # Pairs of Latin-1 text.
    headers: list
    body: bytes = b""

    def header(self, wanted):
        return next((value for name, value in self.headers if name.lower() == wanted), None)

    def head(self):
        headers = [(name, value.encode("latin-1")) for name, value in self.headers]
        return read_head(h11.Request(method=self.method, target=self.target, headers=headers))

    def signed_again(self, fields):
        head = self.head()
        body = self.body if sigv4.needs_body(head) else None
        headers = [host_header(head.host, head.port), *head.headers]
        headers = sigv4.sign_again(head, headers, body, fields)
        return replace(self, headers=[(n.decode(), v.decode("latin-1")) for n, v in headers])

    def send(self, url):
        """The status and the body."""
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
        try:
            chunked = self.header("transfer-encoding") is not None
            headers = dict(self.headers)
            connection.request(self.method, self.target, self.body, headers, encode_chunked=chunked)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


def client(service, url, fields=DUMMY, session=None):
    return (session or botocore.session.Session()).create_client(
        service,
        region_name="eu-west-1",
        endpoint_url=url,
        aws_access_key_id=fields["access_key_id"],
        aws_secret_access_key=fields["secret_access_key"],
        aws_session_token=fields.get("session_token"),
        config=Config(s3={"addressing_style": "path"}, retries={"max_attempts": 0}, proxies={}),
    )


class _MadeError(Exception):
    pass


def made_by(client, operation, **parameters):
    """What the client would send. Nothing is sent."""

    def stop(request, **_):
        url, body = urlsplit(request.url), request.body or b""
        body = body.read() if hasattr(body, "read") else body
        headers = [(n, v.decode() if type(v) is bytes else v) for n, v in request.headers.items()]
        target = request.url.removeprefix(f"{url.scheme}://{url.netloc}")
        body = body.encode() if isinstance(body, str) else bytes(body)
        raise _MadeError(Request(request.method, target, [("Host", url.netloc), *headers], body))

    client.meta.events.register("before-send", stop)
    try:
        getattr(client, operation)(**parameters)
    except _MadeError as made:
        return made.args[0]
    finally:
        client.meta.events.unregister("before-send", stop)
