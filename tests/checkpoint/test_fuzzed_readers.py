"""The fuzz target on chosen and on seeded inputs."""

import json

import fuzz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptconv import CkptconvError
from ckptconv.storage.headers import read_header

ENTRY = '"dtype":"U8","shape":[48],"data_offsets":[0,48]'
SCALARS = st.sampled_from(
    [None, True, 0, -1, 3, 2**31 - 1, 2**70, 1.5, float("inf"), "", "x", "re:(", "U8", "I8", "\ud800", "group", "block"]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "weights"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "header",
    [
        f'{{"a":{{{ENTRY}}},"a":{{{ENTRY}}}}}',
        f'{{"a":{{{ENTRY}}},"b":{{{ENTRY}}}}}',
        f'{{"\\ud800":{{{ENTRY}}}}}',
        f'{{"a":{{{ENTRY},"x":NaN}}}}',
        f'{{"a":{{{ENTRY},"x":1e999}}}}',
        f'{{"a":{{{ENTRY},"x":1{"0" * 400}}}}}',
        f'{{"a":{{{ENTRY},"x":{"[" * 200}{"]" * 200}}}}}',
        f'{{"__metadata__":{{"a":1}},"a":{{{ENTRY}}}}}',
        f'\ufeff{{"a":{{{ENTRY}}}}}',
        *(
            f'{{"a":{{{ENTRY.replace(old, new)}}}}}'
            for old, new in [
                ("[0,", "[-0,"),
                ("[0,", "[false,"),
                ("[48]", "[48.0]"),
                ("[48]", "[-6,-8]"),
                ("U8", "U9"),
                ("U8", "F4"),
            ]
        ),
        f'{{"a":{{{ENTRY}}},"b":{{"dtype":"U8","shape":[{2**40},{2**40},0],"data_offsets":[48,48]}}}}',
    ],
)
def test_malformed_headers_are_refused(header):
    with pytest.raises(CkptconvError, match="not a valid safetensors file"):
        read_header(fuzz.Memory("shard", fuzz.framed(header.encode())))


@pytest.mark.parametrize(
    "header", [f'{{"a":{{{ENTRY},"x":[1]}}}}  ', f'{{"__metadata__":null,"a-0 \\ud83d\\ude00":{{{ENTRY}}}}}']
)
def test_odd_but_valid_headers_are_read(header):
    assert [tensor.shape for tensor in read_header(fuzz.Memory("shard", fuzz.framed(header.encode()))).tensors] == [
        (48,)
    ]
    fuzz.check("header", header.encode())


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("kind", fuzz.JSON_KINDS)
@settings(max_examples=400)
@given(data=st.data())
def test_any_value_in_any_place_gives_a_result_or_our_own_error(kind, data):
    document = json.loads(data.draw(st.sampled_from(fuzz.seeds(kind))))
    found = list(places(document))
    parent, key = found[data.draw(st.integers(0, len(found) - 1))]
    parent[key] = data.draw(VALUES)
    fuzz.check(kind, json.dumps(document).encode())
