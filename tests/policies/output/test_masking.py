import base64
from urllib.parse import quote

from hypothesis import given, settings
from hypothesis import strategies as st

from policies.output import Capture, Mask

SECRET = "s3cr3t/to+ken-s3cr3t"
RAW = SECRET.encode()
FORMS = [RAW, quote(SECRET, safe="").encode(), base64.b64encode(RAW), RAW.hex().encode()]

pieces = st.sampled_from([*FORMS, RAW[:-1], RAW[1:], b" ", b"\n", b"word"]) | st.binary(max_size=8)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(pieces, max_size=12), st.integers(1, 50))
def test_any_chunking_hides_the_same_bytes_and_keeps_the_rest(parts, step):
    data, mask = b"".join(parts), Mask([SECRET])
    fed = b"".join(mask.feed(data[at : at + step]) for at in range(0, len(data), step))
    shown = fed + mask.finish()
    assert shown == mask.whole(data)
    assert not any(form in shown for form in FORMS)
    assert all(new in (old, ord("*")) for old, new in zip(data, shown, strict=True))


def test_text_without_the_secret_is_untouched():
    assert Mask([SECRET]).whole(RAW[:-1] + b" " + RAW) == RAW[:-1] + b" " + b"*" * len(RAW)


def test_what_is_held_back_says_nothing_of_a_guess():
    assert Mask([SECRET]).feed(b"is it s3cr") == Mask([SECRET]).feed(b"is it zzzz") == b"is it "
    assert Mask([SECRET]).feed(b"data: s3cr\n\n") == b"data: s3cr\n\n"


def test_a_capture_keeps_no_part_of_a_secret_at_its_seam():
    head, tail, mask = b"a " + RAW[:9], RAW[9:] + b" z", Mask([SECRET])
    for dropped_bytes in (0, 5):
        masked = mask.capture(Capture(head, tail, len(head + tail) + dropped_bytes))
        assert masked.head + masked.tail == b"a " + b"*" * len(RAW) + b" z"
