from policies.rates import Bucket


def test_a_bucket_allows_a_burst_and_then_its_rate():
    bucket, allowed = Bucket(per_s=2, burst=10, now_s=0), []
    for now_s in [0] * 20 + [1] * 20 + [1000] * 20:
        if not bucket.wait_s(now_s):
            bucket.spend(1, now_s)
            allowed.append(now_s)
    assert allowed == [0] * 10 + [1] * 2 + [1000] * 10


def test_debt_is_paid_off_first():
    bucket = Bucket(per_s=2, burst=1, now_s=0)
    bucket.spend(6, 0)
    assert [bucket.wait_s(now_s) for now_s in (0, 2, 3)] == [3, 1, 0]
