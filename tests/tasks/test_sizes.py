import ast

from hypothesis import given, settings
from hypothesis import strategies as st

from kernelhone.tasks.sizes import declared, rewritten

SOURCE = """
batch = 2 ** 4
height, width = 30, 40
rows = columns = 64
depth: int = 5
shape = (batch, 7)
config = dict(hidden=256, eps=1e-5)
layers = [96] * 3
area = height * width
scale, flag, axis = 0.5, True, -1

def get_inputs():
    return [(512, 512, 3, batch * 100)]
"""


def run(sizes):
    names = {}
    exec(compile(rewritten(ast.parse(SOURCE), sizes), "task", "exec"), names)
    return names


def test_finds_integer_constants_however_they_are_written():
    assert declared(ast.parse(SOURCE)) == {
        **{"batch": 16, "height": 30, "width": 40, "rows": 64, "columns": 64, "depth": 5},
        **{"shape[1]": 7, "config.hidden": 256, "layers[0]": 96, "literal_512": 512},
    }


def test_arithmetic_that_would_hang_or_fail_is_no_size():
    assert declared(ast.parse("a = 9**9**9; b = 1 // 0; c = 1 << 2**40; d = 2 ** (1 - 2); e = 3")) == {"e": 3}


def test_derived_constants_follow():
    names = run({"batch": 3, "height": 2, "rows": 9, "config.hidden": 8, "literal_512": 33})
    assert (names["shape"], names["area"], names["rows"], names["columns"]) == ((3, 7), 80, 9, 64)
    assert names["config"] == {"hidden": 8, "eps": 1e-5}
    assert names["get_inputs"]() == [(33, 33, 3, 300)]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.dictionaries(st.sampled_from(["batch", "height", "width", "rows", "shape[1]"]), st.integers(0, 10**12))
)
def test_what_is_written_is_read_back(sizes):
    tree = ast.parse(SOURCE)
    assert declared(rewritten(tree, sizes)) == declared(ast.parse(SOURCE)) | sizes
    assert ast.dump(tree) == ast.dump(ast.parse(SOURCE))
