import json
import logging
import subprocess
import sys

import httpx2
import pytest

from sandbox_core import ProviderError
from sandbox_core.credentials.provider import Order
from sandbox_core.credentials.providers.aws_sts import MAX_ANSWER_BYTES, AwsStsProvider
from tests.support import s3
from tests.support.aws_clients import client, made_by
from tests.support.issuing import IssuerHarness

pytestmark = pytest.mark.anyio

TABLE = {
    "provider": "aws_sts",
    "hosts": ["s3.example.com"],
    "role_arn": s3.ROLE_ARN,
    "region": "eu-west-1",
    "policy": s3.POLICY,
}
KEYS = """<R><Credentials><AccessKeyId>ASIAQUOTED</AccessKeyId><SessionToken>quoted</SessionToken>
<SecretAccessKey>quoted</SecretAccessKey><Expiration>2001-01-01T00:15:00Z</Expiration>
</Credentials></R>"""
THEN = "Mon, 01 Jan 2001 00:00:00 GMT"


@pytest.fixture
def aws(monkeypatch, tmp_path):
    aws = s3.Aws()
    s3.isolate(monkeypatch, tmp_path)
    for name, value in aws.host_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    with s3.serving(aws) as aws.url:
        yield aws


async def mint(aws, table=None, answer=None, machine="box", timeout_s=60):
    settings = IssuerHarness.read(TABLE | {"sts_url": aws.url} | (table or {})).settings()
    transport = httpx2.MockTransport(answer) if answer else httpx2.AsyncHTTPTransport()
    async with httpx2.AsyncClient(transport=transport, trust_env=False) as http:
        who = {"credential": "it", "tenant": "local", "machine": machine, "job": "job-1"}
        return await AwsStsProvider().mint(
            Order(settings=settings, timeout_s=timeout_s, http=http, **who)
        )


def answering(status, text):
    stream = httpx2.ByteStream(text.encode("latin-1"))
    return lambda _: httpx2.Response(status, stream=stream, headers={"Date": THEN})


async def test_role_is_assumed_with_all_that_the_table_says(aws):
    arn = "arn:aws:iam::aws:policy/ReadOnlyAccess"
    secret = await mint(aws, {"policy_arns": [arn], "external_id": "a+b", "duration_s": 1000})
    (key,), (asked,) = aws.issued, aws.assumed
    assert list(secret.fields.values()) == [key.id, key.secret, key.token]
    assert (secret.lease, secret.lifetime_s) == (None, pytest.approx(1000, abs=5))
    assert json.loads(asked["Policy"]) == s3.POLICY
    assert (asked["PolicyArns.member.1.arn"], asked["ExternalId"]) == (arn, "a+b")
    assert asked["RoleSessionName"] == "firecell-box-job-1"


async def test_session_name_is_one_that_sts_takes(aws):
    await mint(aws, machine="é/" * 50)
    assert aws.assumed[0]["RoleSessionName"].endswith("job-1")


@pytest.mark.parametrize(
    ("delivery", "timeout_s", "duration"),
    [("proxy", 2000, "900"), ("env", 60, "900"), ("env", 1999.5, "2000"), ("env", 9999, "3600")],
)
async def test_keys_in_a_guest_last_as_long_as_its_command(aws, delivery, timeout_s, duration):
    await mint(aws, {"delivery": delivery}, timeout_s=timeout_s)
    assert aws.assumed[0]["DurationSeconds"] == duration


async def test_lifetime_is_by_the_clock_of_sts(aws):
    assert (await mint(aws, answer=answering(200, KEYS))).lifetime_s == 900


async def test_profile_wins_over_the_environment(aws, tmp_path, caplog):
    aws.host_key = s3.Key("ASIAPROFILE", "profiles-secret", "profiles-token")
    (tmp_path / "aws-credentials").write_text(
        "[work]\naws_access_key_id = ASIAPROFILE\naws_secret_access_key = profiles-secret\n"
        "aws_session_token = profiles-token\n"
    )
    with pytest.raises(ProviderError, match=r"403 \(InvalidClientTokenId\).*renew"):
        await mint(aws)
    with caplog.at_level(logging.DEBUG):
        await mint(aws, {"profile": "work"})
    assert "profiles-" not in caplog.text


@pytest.mark.parametrize(
    ("config", "profile", "why"),
    [
        ("", None, "has no AWS keys"),
        ("", "work", "no such AWS profile"),
        ("quoted", None, "could not be read"),
        ("[default]\naws_access_key_id = quoted", None, "could not be read"),
        ("[default]\ncredential_process = echo quoted", None, "could not be read"),
    ],
)
async def test_host_without_usable_keys(aws, monkeypatch, tmp_path, config, profile, why):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    (tmp_path / "aws-config").write_text(config)
    with pytest.raises(ProviderError, match=why) as caught:
        await mint(aws, profile and {"profile": profile})
    assert "quoted" not in str(caught.value)


@pytest.mark.parametrize(
    ("status", "text", "why"),
    [
        (403, "<R><Code>AccessDenied</Code><Message>quoted</Message></R>", "trust policy"),
        (400, "<R><Code>Quoted</Code></R>", r"400\. Have the operator"),
        (503, "quoted \xff", r"503\. Try again"),
        (302, KEYS, "302"),
        (200, "quoted", "no usable keys"),
        (200, KEYS.replace("SessionToken", "Other"), "no usable keys"),
        (200, KEYS.replace("2001-", "2000-"), "no usable keys"),
        (200, KEYS.replace("00Z", "00"), "no usable keys"),
        (200, "<!DOCTYPE R>" + KEYS, "no usable keys"),
        (200, KEYS + " " * MAX_ANSWER_BYTES, "no usable keys"),
    ],
    ids=range(10),
)
async def test_bad_answer_is_never_quoted(aws, status, text, why):
    with pytest.raises(ProviderError, match=why) as caught:
        await mint(aws, answer=answering(status, text))
    assert "quoted" not in str(caught.value).lower()


@pytest.mark.slow
async def test_moto_takes_a_request_only_once_it_is_signed_again(tmp_path):
    from tests.sandbox_core.credentials.providers.aws_bench import open_bench

    with open_bench(tmp_path) as bench:
        fields = (await IssuerHarness(tmp_path).mint(bench.table)).fields
        where = {"Bucket": "bucket", "Key": "a b+c"}
        put = made_by(bench.guest, "put_object", Body=b"stored", **where)
        get = made_by(bench.guest, "get_object", **where)
        assert put.send(bench.url)[0] == 403
        assert put.signed_again(fields).send(bench.url)[0] == 200
        assert get.signed_again(fields).send(bench.url) == (200, b"stored")
        status, text = get.signed_again(fields | {"secret_access_key": "wrong"}).send(bench.url)
        assert (status, b"SignatureDoesNotMatch" in text) == (403, True)


@pytest.mark.slow
async def test_moto_tells_a_command_which_role_it_has(tmp_path):
    from tests.sandbox_core.credentials.providers.aws_bench import open_bench

    with open_bench(tmp_path) as bench:
        fields = (await IssuerHarness(tmp_path).mint(bench.table)).fields
        asked = made_by(client("sts", bench.url), "get_caller_identity")
        status, text = asked.signed_again(fields).send(bench.url)
        assert (status, b"assumed-role/agent/firecell-box-job-1" in text) == (200, True)


@pytest.mark.slow
def test_botocore_is_not_imported_until_it_is_needed():
    modules = "sys, mcp_server.cli, sandbox_core.__main__, sandbox_core.network.injection.sigv4"
    script = f"import {modules}; sys.exit('botocore' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
