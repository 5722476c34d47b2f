"""A provider that needs no server, and the policy that names it."""

import base64
import itertools

from sandbox_core import ProviderError, Secret
from tests.sandbox_core.network.rig import API

REAL = "real-secret-number-1"
STARS = b"*" * len(REAL)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def table(keys=""):
    return f'[credentials.api]\nprovider = "fake"\nenv = "TOKEN"\nhosts = ["{API}"]\n{keys}\n'


class Provider:
    def __init__(self):
        self.numbers = itertools.count(1)
        self.is_down = False
        self.revoked = []
        self.more_fields = {}

    async def mint(self, order):
        if self.is_down:
            raise ProviderError("It is down.")
        token = f"real-secret-number-{next(self.numbers)}"
        return Secret(fields={"token": token, **self.more_fields}, lifetime_s=100, lease=token)

    async def revoke(self, order, lease):
        self.revoked.append(lease)


def sent(server, header="authorization"):
    return [value for each in server.requests for value in each.all(header)]
