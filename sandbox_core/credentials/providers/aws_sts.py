"""Temporary AWS keys, from STS's AssumeRole with a session policy. STS cannot revoke them.

botocore is slow to import. Only the catalogue imports this module, in a thread, on first use.
"""

import logging
import math
import re
from contextlib import suppress
from urllib.parse import urlencode
from xml.etree import ElementTree

from anyio import to_thread
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ProfileNotFound
from botocore.session import Session

from policies.credentials.aws import MIN_DURATION_S, AwsSts
from sandbox_core.credentials.provider import Order, ProviderError, Secret
from sandbox_core.credentials.providers.http import ProviderResponse, send
from sandbox_core.credentials.providers.reading import read_settings

# It would log this host's session token, and what a credential_process printed.
logging.getLogger("botocore").setLevel(logging.CRITICAL)

MAX_ANSWER_BYTES = 64 * 1024
# Every role allows this much, also to a caller that is itself a role.
_SURE_DURATION_S = 3600
_MAX_SESSION_NAME_CHARS = 64
_ELEMENTS = {
    "access_key_id": "AccessKeyId",
    "secret_access_key": "SecretAccessKey",
    "session_token": "SessionToken",
}

_RENEW_KEYS = "Have the operator renew this host's AWS keys."
_TRY_AGAIN = "Try again."
_REMEDIES = {
    "AccessDenied": "Have the operator check role_arn, external_id and the role's trust policy.",
    "ExpiredToken": _RENEW_KEYS,
    "ExpiredTokenException": _RENEW_KEYS,
    "InvalidClientTokenId": _RENEW_KEYS,
    "MalformedPolicyDocument": "Have the operator correct policy or policy_arns.",
    "PackedPolicyTooLarge": "Have the operator shorten the session policy.",
    "RegionDisabledException": "Have the operator turn STS on in this region, or choose another.",
    "RequestExpired": "Have the operator set this host's clock.",
    "SignatureDoesNotMatch": "Have the operator check this host's AWS keys and clock, and region.",
    "Throttling": _TRY_AGAIN,
    "ValidationError": "Have the operator check that the role allows duration_s.",
}


class AwsStsProvider:
    async def mint(self, order: Order) -> Secret:
        table = read_settings(order, AwsSts)
        form = urlencode(_parameters(table, order)).encode()
        # Finding keys can run a program or ask a server, which the deadline must not wait for.
        headers = await to_thread.run_sync(_sign, table, form, abandon_on_cancel=True)
        headers["Accept"] = "*/*"  # Not JSON, which `send` asks for: the answer is read as XML.
        response = await send(order, "POST", table.endpoint, headers, content=form)
        answer = _xml(response.content)
        if response.status != 200:
            raise _refusal(response.status, answer)
        return _secret(response, answer)

    async def revoke(self, order: Order, lease: str) -> None:
        """There is never a lease."""


def _parameters(table: AwsSts, order: Order) -> dict[str, str]:
    # CloudTrail shows it beside all that the keys did. Of a long one, the job's end is kept.
    name = re.sub(r"[^\w+=,.@-]", "-", f"firecell-{order.machine}-{order.job}", flags=re.ASCII)
    # The proxy renews keys. Those in a guest have to last.
    wanted_s = min(order.timeout_s, _SURE_DURATION_S) if table.delivery == "env" else 0
    parameters = {
        "Action": "AssumeRole",
        "Version": "2011-06-15",
        "RoleArn": table.role_arn,
        "RoleSessionName": name[-_MAX_SESSION_NAME_CHARS:],
        "DurationSeconds": str(table.duration_s or max(MIN_DURATION_S, math.ceil(wanted_s))),
        "Policy": table.policy,
        "ExternalId": table.external_id,
        **{f"PolicyArns.member.{n}.arn": arn for n, arn in enumerate(table.policy_arns, 1)},
    }
    return {key: value for key, value in parameters.items() if value is not None}


def _sign(table: AwsSts, form: bytes) -> dict[str, str]:
    """Blocks. The keys are looked for each time, so that new ones need no restart."""
    try:
        found = Session(profile=table.profile).get_credentials()
        keys = found and found.get_frozen_credentials()
    except ProfileNotFound:
        raise ProviderError("This host has no such AWS profile. Tell the operator.") from None
    except Exception:  # Not only botocore's own kinds, and any may quote a key.
        raise ProviderError(
            "This host's AWS keys could not be read. The operator can see why with "
            "`aws sts get-caller-identity`, run as the daemon's user."
        ) from None
    if not keys:
        raise ProviderError(
            "This host has no AWS keys. Have the operator give the daemon some, or set profile."
        )
    kind = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
    request = AWSRequest("POST", table.endpoint, kind, form)
    SigV4Auth(keys, "sts", table.region).add_auth(request)
    return dict(request.headers.items())


def _xml(content: bytes) -> ElementTree.Element:
    """What is too long, or is not plain XML, is an empty element."""
    with suppress(ValueError, ElementTree.ParseError):
        # With no DTD there are no entities to expand.
        if len(content) <= MAX_ANSWER_BYTES and "<!DOCTYPE" not in (text := content.decode()):
            return ElementTree.fromstring(text)  # noqa: S314
    return ElementTree.Element("nothing")


def _refusal(status: int, answer: ElementTree.Element) -> ProviderError:
    code = answer.findtext(".//{*}Code", "")
    if code in _REMEDIES:
        return ProviderError(f"AWS STS answered {status} ({code}). {_REMEDIES[code]}")
    is_passing = status >= 500 or status == 429
    remedy = _TRY_AGAIN if is_passing else "Have the operator check role_arn, region and sts_url."
    return ProviderError(f"AWS STS answered {status}. {remedy}")


def _secret(response: ProviderResponse, answer: ElementTree.Element) -> Secret:
    def text(element: str) -> str:
        return answer.findtext(f".//{{*}}Credentials/{{*}}{element}", "").strip()

    fields = {name: text(element) for name, element in _ELEMENTS.items()}
    lifetime_s = response.seconds_until(text("Expiration"))
    if lifetime_s is None or not all(fields.values()):
        raise ProviderError(
            "AWS STS answered with no usable keys. Have the operator check sts_url."
        )
    return Secret(fields=fields, lifetime_s=lifetime_s)
