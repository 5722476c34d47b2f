import json
import re
from pathlib import Path

import pytest

from policies.credentials.aws import AwsSts
from policies.toml_file import BadFileError
from sandbox_core.tenants.policy_file import parse_policy
from tests.support.issuing import IssuerHarness
from tests.support.s3 import POLICY, ROLE_ARN

TABLE = {
    "provider": "aws_sts",
    "hosts": ["s3.example.com"],
    "role_arn": ROLE_ARN,
    "region": "eu-west-1",
    "policy": POLICY,
}
MANAGED = "arn:aws:iam::aws:policy/ReadOnlyAccess"


def read(**changes):
    return IssuerHarness.read(
        {key: value for key, value in (TABLE | changes).items() if value is not None}
    )


def test_policy_means_the_same_as_text_and_as_a_table():
    assert read(policy=json.dumps(POLICY, indent=400)) == read()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"delivery": "env", "hosts": None},
        {"policy": None, "policy_arns": [MANAGED], "methods": ["GET"], "duration_s": 900},
        {"external_id": "ab", "profile": "work", "sts_url": "https://sts.example.com:8443/sts"},
        {"sts_url": "http://127.0.0.1:5000"},
        {"sts_url": "http://[::1]:5000"},
    ],
)
def test_settings_round_trip(changes):
    table = read(**changes)
    assert AwsSts.model_validate_json(json.dumps(table.settings())) == table


def test_variables():
    proxied, given = read(), read(delivery="env")
    region = {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "eu-west-1"}
    assert proxied.variables == {"AWS_ACCESS_KEY_ID": "access_key_id"}
    assert proxied.plain_variables().keys() == {"AWS_SECRET_ACCESS_KEY", *region}
    assert given.plain_variables() == region
    assert list(given.variables.values()) == given.secret_fields == proxied.secret_fields
    assert proxied.secret_fields == ["access_key_id", "secret_access_key", "session_token"]


def test_endpoint_follows_the_partition():
    china = read(role_arn=ROLE_ARN.replace("aws", "aws-cn"), region="cn-north-1")
    assert read().endpoint == "https://sts.eu-west-1.amazonaws.com/"
    assert china.endpoint == "https://sts.cn-north-1.amazonaws.com.cn/"


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"env": "AWS_ACCESS_KEY_ID"}, "it.env: cannot be set for aws_sts"),
        ({"headers": ["authorization"]}, "it.headers: cannot be set for aws_sts"),
        ({"hosts": None}, "has no hosts"),
        ({"role_arn": "agent"}, "is not a role's ARN"),
        ({"role_arn": ROLE_ARN.replace("aws", "aws-iso")}, "Add sts_url"),
        ({"region": "example.com/"}, "is not a region"),
        ({"policy": None}, "has no session policy"),
        ({"policy": "{"}, "is not valid JSON"),
        ({"policy": "[]"}, "is not a session policy"),
        ({"policy": 1}, "is not a session policy"),
        ({"policy": {"Statement": []}}, "is not a session policy"),
        ({"policy": {"Statement": {"Effect": "Allow", "Action": "*"}}}, "is not a session policy"),
        ({"policy": POLICY | {"Id": "x" * 2048}}, "over 2048 characters"),
        ({"policy_arns": [ROLE_ARN]}, "is not a managed policy's ARN"),
        ({"policy_arns": [MANAGED] * 11}, "policy_arns"),
        ({"duration_s": 899}, "duration_s"),
        ({"external_id": "a b"}, "is not an external ID"),
        ({"sts_url": "http://sts.example.com"}, "sts_url: would send secrets unencrypted"),
        ({"sts_url": "http://127.0.0.1.example.com"}, "sts_url: would send secrets unencrypted"),
        ({"sts_url": "https://me:hunter2@example.com"}, "sts_url: holds a user name"),
        ({"sts_url": "https://example.com:99999"}, "sts_url: is not a web URL"),
        ({"sts_url": "https://example.com/?a=b"}, "sts_url: has a query"),
    ],
)
def test_mistake(changes, why):
    with pytest.raises(BadFileError, match=why) as caught:
        read(**changes)
    assert "hunter2" not in str(caught.value)


def test_documented_example_loads():
    page = (Path(__file__).parents[3] / "docs/aws.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    policy = parse_policy(Path("policy.toml"), example.encode(), local=True).policy
    assert "s3:PutObject" in policy.credentials["reports"].policy
