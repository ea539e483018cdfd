"""Reads a candidate's `TUNE` table, and writes the candidate out with other constants. It runs none of it."""

import ast
import math
import random

Value = int | float | bool | str
Constants = dict[str, Value]
MOST_CONFIGURATIONS = 48


def configurations(source: str) -> list[Constants]:
    """Every combination in the table, or a fixed sample of them. Empty if there is no sound table."""
    assigned = _assignments(source)
    try:
        table = ast.literal_eval(assigned["TUNE"])
    except (KeyError, ValueError, TypeError):
        return []
    if not isinstance(table, dict):
        return []
    choices = {
        name: list(dict.fromkeys(values))
        for name, values in table.items()
        if name in assigned
        and isinstance(values, list | tuple)
        and values
        and all(isinstance(value, Value) for value in values)
    }
    total = math.prod(map(len, choices.values())) if choices else 0
    generator = random.Random(0)
    picks = (
        range(total)
        if total <= MOST_CONFIGURATIONS
        else sorted({generator.randrange(total) for _ in range(MOST_CONFIGURATIONS)})
    )
    return [_combination(choices, pick) for pick in picks]


def filled(source: str, constants: Constants) -> str:
    """The source with only those values changed."""
    assigned = _assignments(source)
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    places = {name: (assigned[name].lineno, assigned[name].col_offset) for name in constants}
    for name in sorted(constants, key=places.__getitem__, reverse=True):
        node = assigned[name]
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + repr(constants[name]).encode() + after]
    return b"".join(lines).decode()


def _combination(choices: dict[str, list[Value]], number: int) -> Constants:
    constants = {}
    for name, values in choices.items():
        number, index = divmod(number, len(values))
        constants[name] = values[index]
    return constants


def _assignments(source: str) -> dict[str, ast.expr]:
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return {}
    assigned = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                assigned[name] = _unwrapped(value)
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                assigned |= {
                    ast.unparse(name): _unwrapped(value) for name, value in zip(names, values, strict=False)
                }
    return assigned


def _unwrapped(value: ast.expr) -> ast.expr:
    """Triton kernels can only read a global that is written `tl.constexpr(128)`."""
    match value:
        case ast.Call(func=ast.Attribute(attr="constexpr") | ast.Name(id="constexpr"), args=[inner]):
            return inner
    return value
