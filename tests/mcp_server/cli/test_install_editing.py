"""The editors that `firecell install` uses, on text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcp_server.cli.editing import jsonc, toml
from mcp_server.cli.editing.documents import rewritten


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", '{\n  "b": 2\n}\n'),
        ("// only", '// only\n{\n  "b": 2\n}\n'),
        ("{ // c\n}", '{ // c\n  "b": 2\n}'),
        ('{\n\t"a": 1 // c \n}', '{\n\t"a": 1, // c \n\t"b": 2\n}'),
        ('{\r\n "a": 1.0 /* , */ ,\r\n}\r\n', '{\r\n "a": 1.0 /* , */ ,\r\n "b": 2,\r\n}\r\n'),
        ('{"a":"//,}\\""}', '{"a":"//,}\\"",\n  "b": 2\n}'),
        ('{"b": 0, "b" : /* c */ 1}', '{"b": 0, "b" : /* c */ 2}'),
        ('{"\\u0062": [1, // c\n]}', '{"\\u0062": // c\n2}'),
    ],
)
def test_json_changes_only_where_it_must(before, after):
    assert rewritten(jsonc, before, jsonc.load(before) | {"b": 2}) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{\n "a": 1,\n "b": 2\n}', '{\n "a": 1\n}'),
        ('{\n "b": 2,\n "a": 1\n}', '{\n "a": 1\n}'),
        ('{"b": 0,"a": 1,"b": [/* c */]}', '{"a": 1/* c */\n}'),
    ],
)
def test_json_deletes_a_member_and_its_comma(before, after):
    assert rewritten(jsonc, before, {"a": 1}) == after


@pytest.mark.parametrize(
    "text",
    ["{", "[]", "{,}", '{"a":[,]}', '{"a":1,,}', "{} /*", "{} /*/", "{a:1}", "{}{}", "[" * 9999],
    ids=lambda text: text[:12],
)
def test_json_that_is_broken_is_refused(text):
    with pytest.raises(ValueError, match=r"line 1|object|deeply"):
        jsonc.load(text)


KEYS = st.sampled_from(["a", "b", "//", '"', "é"])
VALUES = st.recursive(
    st.none() | st.integers(2, 9) | st.text('/*",}\\\né', max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
DOCUMENTS = st.dictionaries(KEYS, VALUES, max_size=3)
GAPS = st.sampled_from(["", " ", "\n\t", "\r\n", ' // "},\n', "/* { // */"])


def spell(value, draw):
    if isinstance(value, dict):
        ends = "{}"
        parts = [f"{spell(key, draw)}:{spell(each, draw)}" for key, each in value.items()]
    elif isinstance(value, list):
        ends, parts = "[]", [spell(each, draw) for each in value]
    else:
        return draw(GAPS) + json.dumps(value) + draw(GAPS)
    comma = "," if parts and draw(st.booleans()) else ""
    return draw(GAPS) + ends[0] + ",".join(parts) + comma + draw(GAPS) + ends[1] + draw(GAPS)


@settings(deadline=None, database=None, max_examples=200)
@given(DOCUMENTS, DOCUMENTS, st.data())
def test_any_json_can_become_any_other_and_keep_its_comments(old, new, data):
    before = spell(old, data.draw)
    assert jsonc.load(before) == old
    after = rewritten(jsonc, before, new)
    assert jsonc.load(after) == new
    for comment in ('// "},', "/* { // */"):
        assert after.count(comment) == before.count(comment)
    assert json.loads(rewritten(jsonc, json.dumps(old), new)) == new


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "before",
    [
        "# c1\n# c2",
        "s = { other = { url = '#no' } } # c1\n# c2\n",
        "[s.other]\nurl = 'x' # c1\n\n# c2\n[next]\n",
        "[s.f]\ncommand = 'x' # c1\n[s.f.env]\nA = 'b'\n\n# c2\n[next]\n",
        "[s.f]\nargs = [ # c1\n]\n[next]\n[s.f.env] # c2\nA = 'b'\n",
        "[s]\nf = { command = 'x' } # c1\n# c2\n",
        "s.f.command = 'x' # c1\ns.f.args = [] # c2\n",
    ],
)
@pytest.mark.parametrize(
    "entry", [{"url": "u"}, {"command": "y", "args": ["a"], "env": {"B": "c"}}]
)
def test_toml_in_any_layout_keeps_its_comments(before, entry, newline):
    before = before.replace("\n", newline)
    wanted = toml.load(before)
    wanted.setdefault("s", {})["f"] = entry
    after = rewritten(toml, before, wanted)
    assert toml.load(after) == wanted
    assert (after.count("# c1"), after.count("# c2")) == (1, 1)
    assert after.count("\n") == after.count(newline)


@pytest.mark.parametrize("wrong", ['{"b": 2} // c', '{"a": 1, "b": 2}'])
def test_an_edit_that_goes_wrong_is_caught(monkeypatch, wrong):
    monkeypatch.setattr(jsonc, "put", lambda *_: wrong)
    with pytest.raises(ValueError, match="more than"):
        rewritten(jsonc, '{"a": 1} // c', {"a": 1, "b": 2})
