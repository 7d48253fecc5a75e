import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featshard.errors import ItemError
from featshard.format import encodings, marks

UINT8 = np.dtype("uint8")
MARK = {"start": 0.5, "end": 1.0, "label": "a"}
TIMES = st.integers(0, 40).map(lambda tenths: tenths / 10)
MARKS = st.lists(
    st.builds(
        lambda times, rest: {"start": min(times), "end": max(times), **rest},
        st.tuples(TIMES, TIMES),
        st.fixed_dictionaries({"label": st.text()}, optional={"score": st.floats(-9, 9)}),
    )
)


@given(st.tuples(st.just("text"), st.text()) | st.tuples(st.just("marks"), MARKS))
def test_a_member_is_plain_text_or_json_and_gives_the_value_back(pair):
    kind, value = pair
    encoding, array = encodings.encoding_for({"encoding": kind}), encodings.pack(value, kind)
    member = b"".join(encoding.encode(array))
    assert (member.decode() if kind == "text" else json.loads(member)) == value
    parsed = encoding.parse(memoryview(member), UINT8)
    assert (parsed.dtype, parsed.shape) == (UINT8, (len(member),))
    assert encodings.unpack(parsed, kind) == value


def test_marks_are_stored_with_floats_whatever_numbers_they_came_as():
    mark = {"label": np.str_("é"), "end": np.float32(1.5), "start": np.int64(1), "score": None}
    assert encodings.pack((mark,), "marks").tobytes().decode() == '[{"start":1.0,"end":1.5,"label":"é"}]'


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("text", b"bytes", "Give a str"),
        ("text", None, "Give a str"),
        ("text", "\ud800", "no valid Unicode"),
        ("marks", MARK, "no list"),
        ("marks", "", "no list"),
        ("marks", [MARK, (0, 1, "a")], "mark 1, .* is no dict"),
        ("marks", [{"start": 0, "end": 1}], "has no `label`"),
        ("marks", [MARK | {"speaker": "a"}], "the key 'speaker'"),
        ("marks", [MARK | {"label": 3}], "`label` that is no str"),
        ("marks", [MARK | {"label": "\ud800"}], "no valid Unicode"),
        ("marks", [MARK | {"start": "0.5"}], "`start`, which is no finite number"),
        ("marks", [MARK | {"end": None}], "`end`, which is no finite number"),
        ("marks", [MARK | {"score": math.nan}], "`score`, which is no finite number"),
        ("marks", [MARK | {"start": -0.1}], "starts before the item"),
        ("marks", [MARK | {"end": 0.4}], "ends before it starts"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(kind, value, message):
    with pytest.raises(ItemError, match=message):
        encodings.pack(value, kind)


@pytest.mark.parametrize(
    ("kind", "member", "message"),
    [
        ("text", b"caf\xc3", "can't decode"),
        ("marks", b"", "truncated"),
        ("marks", b"{}", "no list"),
        ("marks", b'[{"start":2,"end":1,"label":""}]', "ends before"),
        ("marks", b'[{"start":0,"end":1,"label":"\xff"}]', "(?i)utf-8"),
    ],
)
def test_a_bad_member_does_not_parse(kind, member, message):
    with pytest.raises(ValueError, match=message):
        encodings.encoding_for({"encoding": kind}).parse(member, UINT8)


@given(MARKS, TIMES.filter(bool))
def test_two_spans_share_out_each_mark(whole, cut):
    for mark in whole:
        before, after = marks.within([mark], 0, cut), marks.within([mark], cut, 5 - cut)
        assert len(before + after) == 1 + (mark["start"] < cut < mark["end"])
        assert sum(part["end"] - part["start"] for part in before + after) == pytest.approx(
            mark["end"] - mark["start"]
        )
        assert [part["end"] for part in after] == [round(mark["end"] - cut, 1)] * len(after)
        assert all(part["label"] == mark["label"] for part in before + after)
