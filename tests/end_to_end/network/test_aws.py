"""Real boto3 in a guest, against a server that checks signatures without botocore."""

import importlib.util
import json
import tarfile
from pathlib import Path

import pytest

from tests.support import s3
from tests.support.world import API

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PROGRAM = f"""
import os, boto3, botocore.exceptions
client = boto3.client("s3", endpoint_url="https://{API}")
data = os.urandom(300_000)
client.put_object(Bucket="bucket", Key="a b/\xe9+1.bin", Body=data)
assert client.get_object(Bucket="bucket", Key="a b/\xe9+1.bin")["Body"].read() == data
print(data[:16].hex(), [value for name, value in os.environ.items() if name.startswith("AWS_")])
"""


def pack_boto3(archive):
    """From this environment, since the island has no registry. Of the services, only S3."""

    def only_s3(member):
        parts = Path(member.name).parts
        is_another = member.isdir() and parts[1:2] == ("data",) and parts[2:3] not in ((), ("s3",))
        return None if is_another or "__pycache__" in parts else member

    with tarfile.open(archive, "w") as tar:
        for name in ("boto3", "botocore", "dateutil", "jmespath", "s3transfer", "six", "urllib3"):
            origin = Path(importlib.util.find_spec(name).origin)
            path = origin.parent if origin.stem == "__init__" else origin
            tar.add(path, path.name, filter=only_s3)


async def test_boto3_puts_and_gets_with_keys_that_it_never_sees(tools, world):
    aws = world.servers.aws
    world.set_policy(
        more=f'[credentials.aws]\nprovider = "aws_sts"\nhosts = ["{API}"]\nregion = "eu-west-1"\n'
        f"role_arn = '{s3.ROLE_ARN}'\npolicy = '{json.dumps(s3.POLICY)}'\n"
        'sts_url = "http://127.0.0.1/"\n'
    )
    machine = await tools.create(egress=[API])
    pack_boto3(world.sandbox.path.parent / "boto3.tar")
    await machine.call("copy_in", source="boto3.tar", destination="boto3.tar")
    output = await machine.run(
        "tar xf boto3.tar && python3", stdin=PROGRAM, credentials=["aws"], wait_s=300
    )
    (key,) = aws.issued
    assert output.split()[0] == aws.objects["bucket/a b/\xe9+1.bin"][:16].hex()
    assert not any(part in output for part in (key.id, key.secret, key.token))
    assert aws.refused == []

    # With no stated hash, the proxy holds the body in order to sign it.
    curl = 'curl -sS --aws-sigv4 aws:amz:eu-west-1:{} -u "$AWS_ACCESS_KEY_ID:x" -w %{{http_code}}'
    post = f"{curl.format('sqs')} -H 'Expect: 100-continue' --data-binary @- https://{API}/queue"
    await machine.run(f"echo message | {post}", credentials=["aws"])
    seen, keys = world.servers.requests[-1], {each.id: each for each in aws.issued}
    assert s3.verify("POST", "/queue", seen.headers.items(), b"message\n", keys).service == "sqs"
    assert "under 1 MiB" in await machine.run(f"head -c 2M /dev/zero | {post}", credentials=["aws"])
    trade = f"{curl.format('sts')} -d Action=GetSessionToken https://{API}/"
    assert "traded for another" in await machine.run(trade, credentials=["aws"])
