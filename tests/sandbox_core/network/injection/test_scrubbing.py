"""Answers with tokens of real length, and long enough for `Mask` to build its automata."""

import base64
import gzip
import random
from itertools import pairwise

import h11
import pytest

from policies.output import Mask
from policies.output._form_filter import _BUILD_AFTER_BYTES, FormFilter
from policies.output._secret_forms import forms_of
from sandbox_core.network.injection.scrubbing import Scrubber
from sandbox_core.network.messages import UpstreamResponse, read_head
from sandbox_core.network.streams import CHUNK_BYTES

pytestmark = pytest.mark.anyio

HEAD = read_head(h11.Request(method="GET", target="/", headers=[("Host", "example.com")]))
LEAD_IN = b" " * _BUILD_AFTER_BYTES


def token(chars):
    return base64.b64encode(random.Random(chars).randbytes(chars)).decode()[:chars]


SECRETS = {
    "short": [token(40)],
    "long": [token(1000)],
    "several": [token(8), token(40), token(100), token(1000), token(3000)],
    "awkward": [token(1000), r"(a|b)*\x41[^$.+?{2}", "pässwörd\0☃ and\nits second line"],
}


def all_forms(secrets):
    return sorted({form.encode() for secret in secrets for form in forms_of(secret)})


def masked_plainly(data, forms):
    masked = bytearray(data)
    for form in forms:
        at = -1
        while (at := data.find(form, at + 1)) >= 0:
            masked[at : at + len(form)] = b"*" * len(form)
    return bytes(masked)


async def scrubbed(mask, chunks, headers=()):
    async def body():
        for chunk in chunks:
            yield chunk

    answer = UpstreamResponse(200, b"OK", list(headers), body())
    answer = await Scrubber(mask, HEAD, decompresses=True).response(answer)
    return [chunk async for chunk in answer.body]


@pytest.mark.parametrize("secrets", SECRETS.values(), ids=SECRETS)
async def test_each_form_is_masked_wherever_it_is_split_and_nothing_else_is(secrets):
    rng, forms, mask = random.Random(0), all_forms(secrets), Mask(secrets)
    await scrubbed(mask, [LEAD_IN, LEAD_IN])
    for form in forms:
        near = rng.choice(forms)
        noise = [b"", b"\n", rng.randbytes(9), token(70).encode(), near[1:-1], near[:9]]
        before, after = rng.choice(noise), rng.choice(noise)
        data = before + form + after
        inside = len(before) + rng.randrange(len(form))
        cuts = sorted([0, inside, *rng.choices(range(len(data)), k=2), len(data)])
        shown = await scrubbed(mask, [data[start:end] for start, end in pairwise(cuts)])
        assert b"".join(shown) == masked_plainly(data, forms)


def test_no_form_is_lost_or_moved_while_the_automata_are_built():
    forms = all_forms(SECRETS["several"])
    form_filter = FormFilter(forms)
    for _ in range(4):
        assert form_filter.candidates(LEAD_IN + b" ".join(forms)) == forms


def test_a_long_answer_is_not_searched_once_for_each_form():
    forms = all_forms(SECRETS["long"])
    form_filter = FormFilter(forms)
    assert form_filter.candidates(LEAD_IN) == forms
    assert form_filter.candidates(token(5000).encode() + bytes(range(256))) == []
    assert all(form in form_filter.candidates(b"\xff\n" + form) for form in forms)


async def test_the_longest_secret_that_a_policy_allows_is_masked():
    secret = token(16 * 1024)
    shown = await scrubbed(Mask([secret]), [LEAD_IN, LEAD_IN, secret.encode()])
    assert b"".join(shown).strip() == b"*" * len(secret)


async def test_what_was_read_ahead_is_searched_a_chunk_at_a_time():
    stored = gzip.compress(LEAD_IN[: 4 * CHUNK_BYTES], compresslevel=0)
    shown = await scrubbed(Mask([token(40)]), [stored], [(b"Content-Encoding", b"gzip")])
    assert b"".join(shown) == stored
    assert max(map(len, shown)) < 2 * CHUNK_BYTES


async def test_a_secret_is_found_across_gzip_members_and_chunks():
    secret = token(40)
    padding = gzip.compress(LEAD_IN[: CHUNK_BYTES - 400], compresslevel=0)
    stored = padding + b"".join(gzip.compress(char.encode()) for char in secret)
    assert len(padding) < CHUNK_BYTES < len(stored)
    shown = await scrubbed(Mask([secret]), [stored], [(b"Content-Encoding", b"gzip")])
    assert b"".join(shown).strip() == b"*" * len(secret)
