"""An authorization server made of Authlib's own grant and revocation endpoint."""

import secrets
from contextlib import contextmanager
from dataclasses import dataclass

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, InvalidScopeError, TokenMixin, grants
from authlib.oauth2.rfc7009 import RevocationEndpoint
from flask import Flask, request
from werkzeug.serving import WSGIRequestHandler, make_server

from tests.support.issuing import in_file, serving

# Each has characters that survive only if they are form-encoded.
CLIENT_ID = "agent:one"
CLIENT_SECRET = "s3cret +%41:&=é-of-the-client"
SCOPES = ("read", "write")
_AUTH_METHODS = ["client_secret_basic", "client_secret_post"]


class _Client(ClientMixin):
    def get_client_id(self):
        return CLIENT_ID

    def check_client_secret(self, client_secret):
        return client_secret == CLIENT_SECRET

    def check_endpoint_auth_method(self, method, endpoint):
        return True

    def check_grant_type(self, grant_type):
        return grant_type == "client_credentials"

    def get_allowed_scope(self, scope):
        if set((scope or "").split()) - set(SCOPES):
            raise InvalidScopeError
        return scope or " ".join(SCOPES)


@dataclass
class Token(TokenMixin):
    scopes: list
    audience: str | None
    auth_method: str
    revoked: bool = False

    def check_client(self, client):
        return True


class OAuth:
    """`issued` has a `Token` for each access token."""

    def __init__(self):
        self.url = None
        self.issued = {}

    def table(self, directory, **changes):
        return {
            "provider": "oauth2",
            "env": "API_TOKEN",
            "hosts": ["api.example.com"],
            "token_url": f"{self.url}/token",
            "revocation_url": f"{self.url}/revoke",
            "client_id": CLIENT_ID,
            "client_secret": in_file(directory, "client-secret", CLIENT_SECRET),
            "scopes": ["read"],
        } | changes

    def allows(self, access_token, scope):
        token = self.issued.get(access_token)
        return token is not None and not token.revoked and scope in token.scopes


def _application(issued):
    class Grant(grants.ClientCredentialsGrant):
        TOKEN_ENDPOINT_AUTH_METHODS = _AUTH_METHODS

    class Revocation(RevocationEndpoint):
        CLIENT_AUTH_METHODS = _AUTH_METHODS

        def query_token(self, token_string, token_type_hint):
            return issued.get(token_string)

        def revoke_token(self, token, request):
            token.revoked = True

    def save(token, asked):
        audience = request.form.get("audience")
        issued[token["access_token"]] = Token(token["scope"].split(), audience, asked.auth_method)

    app = Flask(__name__)
    app.config["OAUTH2_ACCESS_TOKEN_GENERATOR"] = lambda **_: secrets.token_urlsafe()
    server = AuthorizationServer(app, lambda name: _Client() if name == CLIENT_ID else None, save)
    server.register_grant(Grant)
    server.register_endpoint(Revocation)
    app.post("/token", endpoint="token")(lambda: server.create_token_response())
    app.post("/revoke", endpoint="revoke")(lambda: server.create_endpoint_response("revocation"))
    return app


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def open_oauth():
    oauth = OAuth()
    server = make_server("127.0.0.1", 0, _application(oauth.issued), request_handler=_Quiet)
    with serving(server) as oauth.url:
        yield oauth
