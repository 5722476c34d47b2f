"""The tests' own verifier, against AWS's published examples.

The first are from the S3 API reference ("Transferring Payload in a Single Chunk"), and the others
from AWS's Signature Version 4 test suite.
"""

import hashlib
from datetime import datetime

import pytest

from tests.support.s3 import AwsError, Key, verify

S3_KEY = Key("AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
SUITE_KEY = Key("AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY")
PUT = {"date": "Fri, 24 May 2013 00:00:00 GMT", "x-amz-storage-class": "REDUCED_REDUNDANCY"}
FORM = {"content-type": "application/x-www-form-urlencoded"}
VANILLA = "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"

EXAMPLES = {
    "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41":
        ("s3", "GET", "/test.txt", {"range": "bytes=0-9"}, b""),
    "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd":
        ("s3", "PUT", "/test$file.text", PUT, b"Welcome to Amazon S3."),
    "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543":
        ("s3", "GET", "/?lifecycle", {}, b""),
    "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7":
        ("s3", "GET", "/?max-keys=2&prefix=J", {}, b""),
    VANILLA: ("service", "GET", "/", {}, b""),
    "b97d918cfa904a5beff61c982a1b6f458b799221646efd99d3219ec94cdf2500":
        ("service", "GET", "/?Param2=value2&Param1=value1", {}, b""),
    "ff11897932ad3f4e8b18135d722051e5ac45fc38421b1da7b9d196a0fe09473a":
        ("service", "POST", "/", FORM, b"Param1=value1"),
}  # fmt: skip


def example(signature):
    service, method, target, headers, body = EXAMPLES[signature]
    key, stamp, host = SUITE_KEY, "20150830T123600Z", "example.amazonaws.com"
    if service == "s3":
        key, stamp, host = S3_KEY, "20130524T000000Z", "examplebucket.s3.amazonaws.com"
        headers = headers | {"x-amz-content-sha256": hashlib.sha256(body).hexdigest()}
    headers = headers | {"host": host, "x-amz-date": stamp}
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={key.id}/{stamp[:8]}/us-east-1/{service}/aws4_request,"
        f"SignedHeaders={';'.join(sorted(headers))},Signature={signature}"
    )
    request = {"method": method, "target": target, "headers": list(headers.items()), "body": body}
    return request | {"keys": {key.id: key}, "now": datetime.fromisoformat(stamp).timestamp()}


@pytest.mark.parametrize("signature", EXAMPLES)
def test_example_is_accepted_and_no_change_to_it_is(signature):
    request = example(signature)
    key = verify(**request).key
    for change, code in [
        ({"method": "DELETE"}, "SignatureDoesNotMatch"),
        ({"target": request["target"] + "x"}, "SignatureDoesNotMatch"),
        ({"body": b"other"}, "Mismatch|DoesNotMatch"),
        ({"headers": [*request["headers"], ("X-Amz-Acl", "public-read")]}, "AccessDenied"),
        ({"now": request["now"] + 3600}, "RequestTimeTooSkewed"),
        ({"keys": {}}, "Invalid"),
        ({"keys": {key.id: Key(key.id, "other")}}, "SignatureDoesNotMatch"),
        ({"keys": {key.id: Key(key.id, key.secret, "token")}}, "InvalidToken"),
        ({"keys": {key.id: Key(key.id, key.secret, expires_at=0)}}, "ExpiredToken"),
    ]:
        with pytest.raises(AwsError, match=code):
            verify(**request | change)


@pytest.mark.parametrize("target", ["//", "/./", "/example/..", "/example1/example2/../.."])
def test_path_is_normalised_outside_s3(target):
    verify(**example(VANILLA) | {"target": target})
