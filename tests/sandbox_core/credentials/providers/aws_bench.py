"""moto's server, which checks signatures, tokens and the role's rights."""

import json
from contextlib import contextmanager

import pytest
from moto.core import enable_iam_authentication
from moto.iam.access_control import IAMPolicy, PermissionResult
from moto.server import ThreadedMotoServer
from moto.sts.models import sts_backends

from tests.support import s3
from tests.support.aws_clients import Request, client, made_by

CONTENT = b"from moto"


def _allowing(action, **rest):
    statement = {"Effect": "Allow", "Action": action, **(rest or {"Resource": "*"})}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})


class AwsBench:
    revocable, expires = False, True

    def __init__(self, url, directory):
        self.url = url
        iam, self.guest = client("iam", url), client("s3", url)
        user = iam.create_user(UserName="host")["User"]["Arn"]
        iam.put_user_policy(UserName="host", PolicyName="all", PolicyDocument=_allowing("sts:*"))
        self.host_key = iam.create_access_key(UserName="host")["AccessKey"]
        trust = _allowing("sts:AssumeRole", Principal={"AWS": user})
        iam.create_role(RoleName="agent", AssumeRolePolicyDocument=trust)
        iam.put_role_policy(RoleName="agent", PolicyName="all", PolicyDocument=_allowing("s3:*"))
        iam.create_user(UserName="powerless")
        powerless = iam.create_access_key(UserName="powerless")["AccessKey"]
        (directory / "aws-credentials").write_text(
            f"[powerless]\naws_access_key_id = {powerless['AccessKeyId']}\n"
            f"aws_secret_access_key = {powerless['SecretAccessKey']}\n"
        )
        where = {"LocationConstraint": "eu-west-1"}
        self.guest.create_bucket(Bucket="bucket", CreateBucketConfiguration=where)
        self.guest.put_object(Bucket="bucket", Key="key", Body=CONTENT)

        self.own_secrets = [self.host_key["SecretAccessKey"], powerless["SecretAccessKey"]]
        self.table = self.table_at(url)
        self.refused = self.table | {"profile": "powerless"}

    def table_at(self, url):
        return {
            "provider": "aws_sts",
            "hosts": ["s3.example.com"],
            "role_arn": s3.ROLE_ARN,
            "region": "eu-west-1",
            "policy": s3.POLICY,
            "sts_url": url,
        }

    def accepts(self, fields):
        request = made_by(self.guest, "get_object", Bucket="bucket", Key="key")
        return request.signed_again(fields).send(self.url) == (200, CONTENT)

    def accepts_beyond_scope(self, fields):
        """moto keeps a session's policy and does not enforce it, so its evaluator is asked here."""
        sts = sts_backends["123456789012"]["aws"]
        policy = sts.get_assumed_role_from_access_key(fields["access_key_id"]).policy

        def permits(resource):
            found = IAMPolicy(policy).is_action_permitted(
                "s3:GetObject", f"arn:aws:s3:::{resource}"
            )
            return found == PermissionResult.PERMITTED

        assert not policy or permits("bucket/key")
        return not policy or permits("other/key")


@contextmanager
def open_bench(directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        s3.isolate(monkeypatch, directory)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            Request("POST", "/moto-api/reset", []).send(url)  # Its state is the process's.
            bench = AwsBench(url, directory)
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", bench.host_key["AccessKeyId"])
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bench.host_key["SecretAccessKey"])
            with enable_iam_authentication():  # It sets INITIAL_NO_AUTH_ACTION_COUNT to 0.
                yield bench
        finally:
            server.stop()
