import functools
import hashlib
import time
from dataclasses import replace

import botocore.session
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.network.route import DeniedError
from sandbox_core.network.injection import sigv4
from tests.support import s3
from tests.support.aws_clients import DUMMY, PLACEHOLDER, Request, client, made_by

KEY = s3.Key("ASIAREAL", "real/secret+key", "real/session+token==")
FIELDS = {"access_key_id": KEY.id, "secret_access_key": KEY.secret, "session_token": KEY.token}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        s3.isolate(monkeypatch, tmp_path_factory.mktemp("aws"))
        session = botocore.session.Session()

        @functools.cache
        def get(service, *, real=False):
            return client(service, "https://aws.example.com", FIELDS if real else DUMMY, session)

        yield get


def verified(request):
    sent = request.signed_again(FIELDS)
    assert PLACEHOLDER not in str(sent.headers)
    assert KEY.secret not in str(sent.headers)
    return s3.verify(sent.method, sent.target, sent.headers, sent.body, {KEY.id: KEY})


def authorization(service="s3", names="host;x-amz-date"):
    return (
        f"AWS4-HMAC-SHA256 Credential={PLACEHOLDER}/20010101/eu-west-1/{service}/aws4_request, "
        f"SignedHeaders={names}, Signature={'0' * 64}"
    )


def by_hand(target="/", *headers, service="s3", names="host;x-amz-date", body=b""):
    usual = [("Host", "aws.example.com"), ("X-Amz-Date", "20010101T000000Z")]
    usual += [("Authorization", authorization(service, names)), ("Content-Length", str(len(body)))]
    return Request("POST", target, [*usual, *headers], body)


ODD_KEYS = ["a b+c", "a//b/", "../a/./b", "/lead", "é/设定✅", "100%25 %", "a?b#c&d=e", "~*'()$:@"]
CALLS = [
    *(("s3", "get_object", {"Bucket": "bucket", "Key": key}) for key in ODD_KEYS),
    ("s3", "put_object", {"Bucket": "bucket", "Key": "k", "Body": b"x", "Metadata": {"a": "b  c"}}),
    ("s3", "get_object", {"Bucket": "bucket", "Key": "session", "Range": "bytes=0-9"}),
    ("s3", "list_objects_v2", {"Bucket": "bucket", "Prefix": "session +/", "Delimiter": ""}),
    ("s3", "create_multipart_upload", {"Bucket": "bucket", "Key": "k"}),
    ("s3", "delete_objects", {"Bucket": "bucket", "Delete": {"Objects": [{"Key": "k"}]}}),
    ("dynamodb", "get_item", {"TableName": "table", "Key": {"id": {"S": "é"}}}),
    ("sns", "publish", {"TopicArn": "arn:aws:sns:eu-west-1:1:t", "Message": "a b+c"}),
    ("lambda", "invoke", {"FunctionName": "arn:aws:lambda:eu-west-1:1:function:f"}),
    ("lambda", "untag_resource", {"Resource": "arn:a/b c", "TagKeys": ["b", "a-b", "a"]}),
    ("ecr", "describe_repositories", {}),
    ("codeartifact", "list_domains", {}),
    ("redshift", "describe_clusters", {}),
    ("sts", "get_caller_identity", {}),
]


@pytest.mark.parametrize(("service", "operation", "parameters"), CALLS)
def test_signature_is_the_one_that_botocore_makes_with_the_real_keys(
    sdk, monkeypatch, service, operation, parameters
):
    guests = made_by(sdk(service), operation, **parameters)
    found = verified(guests)
    assert (found.region, found.service) == ("eu-west-1", service)

    real = made_by(sdk(service, real=True), operation, **parameters)
    then = time.strptime(real.header("x-amz-date"), "%Y%m%dT%H%M%SZ")
    monkeypatch.setattr(sigv4.time, "gmtime", lambda: then)
    assert guests.signed_again(FIELDS).header("authorization") == real.header("authorization")


@seeded
@given(st.text(min_size=1), st.text())
def test_any_key_and_query_from_botocore(sdk, key, version):
    verified(made_by(sdk("s3"), "get_object", Bucket="bucket", Key=key, VersionId=version))


@seeded
@given(
    st.lists(st.sampled_from([*"/?&=+%.;#~a*[", "..", "%2f", "%2B", "%ff", "%7E"])),
    st.lists(st.text("a ,\t\xe9\xa0\x85").map(lambda text: text.strip(" \t")), max_size=3),
    st.sampled_from(["s3", "execute-api"]),
    st.binary(max_size=3),
)
def test_any_target_and_headers(pieces, values, service, body):
    headers = [("X-Amz-Meta-A", value) for value in values]
    verified(by_hand("/" + "".join(pieces), *headers, service=service, body=body))


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ("/?b&a=&&", "/?a=&b="),
        ("/?a=2&a=1", "/?a=1&a=2"),
        ("/?a=b+c", "/?a=b%20c"),
        ("/?a=b=/:%7e%2b%", "/?a=b%3D%2F%3A~%2B%25"),
        ("/a$b%c3%a9", "/a%24b%C3%A9"),
    ],
)
def test_odd_spelling_is_signed_as_the_plain_one(odd, plain):
    sent = by_hand(odd).signed_again(FIELDS)
    s3.verify("POST", plain, sent.headers, b"", {KEY.id: KEY})


def test_signs_what_the_guest_signed_and_every_amz_header_at_the_hosts_time():
    headers = {"Range": "bytes=0-1", "Accept": "*/*", "X-Amz-Acl": "private", "TE": "trailers"}
    headers |= {"X-Amz-Security-Token": "the guest's", "x-amz-s3session-token": "the guest's"}
    request = by_hand("/", *headers.items(), names="authorization;gone;range;te")
    assert verified(request).signed_headers == [
        *("host", "range", "x-amz-acl", "x-amz-content-sha256"),
        *("x-amz-date", "x-amz-security-token"),
    ]
    assert "the guest's" not in str(request.signed_again(FIELDS).headers)


@pytest.mark.parametrize(
    "stated",
    [hashlib.sha256(b"x").hexdigest(), "UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER"],
)
def test_body_streams_if_its_hash_is_stated(stated):
    request = by_hand("/", ("X-Amz-Content-SHA256", stated), body=b"x")
    assert not sigv4.needs_body(request.head())
    verified(request)


def test_body_is_needed_otherwise():
    assert sigv4.needs_body(by_hand(service="sqs", body=b"x").head())
    assert not sigv4.needs_body(by_hand(service="sqs").head())


def test_mock_s3_stores_what_botocore_streams_and_refuses_the_guests_own(sdk):
    aws, data = s3.Aws(), bytes(range(256)) * 5000
    aws.issued.append(KEY)
    put = made_by(sdk("s3"), "put_object", Bucket="bucket", Key="a b+é", Body=data)
    get = made_by(sdk("s3"), "get_object", Bucket="bucket", Key="a b+é")
    assert (put.header("content-encoding"), put.header("expect")) == ("aws-chunked", "100-continue")
    with s3.serving(aws) as url:
        assert put.send(url)[0] == 403
        spoilt = replace(put, body=put.body.replace(b"abc", b"abd", 1))
        assert spoilt.signed_again(FIELDS).send(url)[0] == 400
        assert put.signed_again(FIELDS).send(url)[0] == 200
        assert get.signed_again(FIELDS).send(url) == (200, data)
        direct = client("s3", url, FIELDS)
        direct.put_object(Bucket="bucket", Key="direct", Body=data)
        assert direct.get_object(Bucket="bucket", Key="direct")["Body"].read() == data
        direct.close()
    assert aws.refused == ["InvalidAccessKeyId", "BadDigest"]


def denial(request):
    with pytest.raises(DeniedError) as caught:
        request.signed_again(FIELDS)
    assert "quoted" not in str(caught.value).lower()
    return str(caught.value)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (["STREAMING-AWS4-HMAC-SHA256-PAYLOAD"], "chunk by chunk"),
        (["STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER"], "chunk by chunk"),
        (["STREAMING-AWS4-HMAC-SHA256-EVENTS"], "chunk by chunk"),
        (["quoted"], "malformed"),
        ([""], "malformed"),
        (["UNSIGNED-PAYLOAD"] * 2, "repeated"),
    ],
)
def test_payload_that_cannot_be_signed(values, why):
    headers = [("x-amz-content-sha256", value) for value in values]
    assert why in denial(by_hand("/", *headers, body=b"x"))


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ([authorization().replace("HMAC", "ECDSA-P256")], "SigV4a"),
        ([], "one Authorization"),
        ([authorization()] * 2, "one Authorization"),
        ([f"AWS {PLACEHOLDER}:quoted"], "one Authorization"),
        ([authorization() + ", Credential=quoted"], "one Authorization"),
        ([authorization("s3/quoted")], "one Authorization"),
        ([authorization("")], "one Authorization"),
        ([authorization()[:-1]], "one Authorization"),
    ],
)
def test_authorization_that_cannot_be_replaced(values, why):
    headers = [("Host", "aws.example.com"), ("Content-Length", "1")]
    request = Request("PUT", "/", headers + [("Authorization", each) for each in values], b"x")
    assert not sigv4.needs_body(request.head())
    assert why in denial(request)


@pytest.mark.parametrize(
    ("service", "operation", "parameters"),
    [
        ("sts", "get_session_token", {}),
        ("iam", "create_access_key", {}),
        ("cognito-identity", "list_identity_pools", {"MaxResults": 1}),
        ("eks-auth", "assume_role_for_pod_identity", {"clusterName": "c", "token": "a.b.c"}),
        ("s3", "create_session", {"Bucket": "quoted"}),
        ("ecr", "get_authorization_token", {}),
        ("ecr-public", "get_authorization_token", {}),
        ("codeartifact", "get_authorization_token", {"domain": "quoted"}),
        ("redshift", "get_cluster_credentials", {"DbUser": "quoted"}),
        ("redshift-serverless", "get_credentials", {}),
        ("lakeformation", "get_temporary_glue_table_credentials", {"TableArn": "quoted"}),
        ("lightsail", "create_bucket_access_key", {"bucketName": "quoted"}),
        ("ssm", "get_access_token", {"AccessRequestId": "oi-0123456789ab"}),
    ],
)
def test_call_that_mints_a_credential(sdk, service, operation, parameters):
    assert "traded for another" in denial(made_by(sdk(service), operation, **parameters))


@pytest.mark.parametrize(
    "asked",
    [
        by_hand(service="STS"),
        by_hand(service="awsssoportal"),
        by_hand("/?a&%73ession=", service="s3express"),
        by_hand("//v20180820/accessgrantsinstance/dataaccess"),
        by_hand("/v1/authorization%2Dtoken", service="codeartifact"),
        by_hand("/?Action=GetAuthorizationToken", service="ecr"),
        by_hand("/service/Registry/operation/GetAuthorizationToken", service="ecr"),
        by_hand(
            "/",
            ("X-Amz-Content-SHA256", "UNSIGNED-PAYLOAD"),
            service="redshift",
            body=b"Action=%47etClusterCredentials",
        ),
    ],
)
def test_minting_in_another_spelling(asked):
    assert "traded for another" in denial(asked)


WHO_AM_I = "Action=GetCallerIdentity&Version=2011-06-15"
UNSIGNED = ("X-Amz-Content-SHA256", "UNSIGNED-PAYLOAD")


@pytest.mark.parametrize(
    "asked",
    [
        by_hand(service="sts", body=WHO_AM_I.encode()),
        by_hand("/", UNSIGNED, service="sts", body=WHO_AM_I.encode()),
        by_hand("/?Version=2011-06-15&Action=GetCallerIdentity", service="sts"),
    ],
)
def test_a_command_may_ask_who_it_is(asked):
    assert verified(asked).service == "sts"


@pytest.mark.parametrize(
    "asked",
    [
        by_hand(f"/?{WHO_AM_I}", service="sts", body=b"Action=GetSessionToken"),
        by_hand(f"/?{WHO_AM_I}", UNSIGNED, service="sts", body=b"Action=GetSessionToken"),
        by_hand("/?Action=GetSessionToken", service="sts", body=WHO_AM_I.encode()),
        by_hand(f"/?{WHO_AM_I}&%41ction=GetSessionToken", service="sts"),
        by_hand(f"/?{WHO_AM_I};Action=GetSessionToken", service="sts"),
        by_hand(f"/?{WHO_AM_I}", ("X-Amz-Target", "STS.GetSessionToken"), service="sts"),
        by_hand(f"/service/STS/operation/GetSessionToken?{WHO_AM_I}", service="sts"),
        by_hand(f"/?{WHO_AM_I}", service="iam"),
    ],
)
def test_no_other_action_goes_along_with_asking_who_it_is(asked):
    assert "traded for another" in denial(asked)
