"""Finds the integer constants of a task, and rewrites them."""

import ast
import copy
from collections.abc import Iterator, Mapping

from kernelhone.records.task import Sizes

_GENERATORS = ("get_inputs", "get_init_inputs")
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Pow, ast.LShift)
# Smaller literals inside a generator are axes, kernel widths and the like.
_SMALLEST_LITERAL = 32


def declared(tree: ast.Module) -> Sizes:
    return {name: value for name, value, _ in _sites(tree)}


def rewritten(tree: ast.Module, sizes: Mapping[str, int]) -> ast.Module:
    """A copy of `tree` with other sizes. Constants derived from them follow when it runs."""
    tree = copy.deepcopy(tree)
    current = declared(tree)
    values = {
        node: sizes[name] for name, _, node in _sites(tree) if sizes.get(name, current[name]) != current[name]
    }

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if node in values:
                return ast.copy_location(ast.Constant(values[node]), node)
            return self.generic_visit(node)

    Replace().visit(tree)
    return tree


def _sites(tree: ast.Module) -> Iterator[tuple[str, int, ast.AST]]:
    for statement in tree.body:
        match statement:
            case (
                ast.Assign(targets=[target, *_], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                yield from _assigned(target, value)
            case ast.FunctionDef(name=name) if name in _GENERATORS:
                yield from _literals(statement)


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, int, ast.AST]]:
    match target, value:
        case ast.Tuple(elts=names), ast.Tuple(elts=items) if len(names) == len(items):
            for name, item in zip(names, items, strict=True):
                yield from _assigned(name, item)
        case _:
            yield from _within(ast.unparse(target), value)


def _within(name: str, node: ast.expr) -> Iterator[tuple[str, int, ast.AST]]:
    if (value := _integer(node)) is not None:
        yield name, value, node
    match node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            for index, item in enumerate(items):
                yield from _within(f"{name}[{index}]", item)
        case ast.Dict(keys=keys, values=items):
            for key, item in zip(keys, items, strict=True):
                if isinstance(key, ast.Constant):
                    yield from _within(f"{name}.{key.value!s}", item)
        case ast.Call(args=items, keywords=keywords):
            for index, item in enumerate(items):
                yield from _within(f"{name}[{index}]", item)
            for keyword in keywords:
                yield from _within(f"{name}.{keyword.arg}", keyword.value)


def _literals(node: ast.AST) -> Iterator[tuple[str, int, ast.AST]]:
    """Sizes written straight into a call or a local name. Equal ones share a name, so they stay equal."""
    for child in ast.iter_child_nodes(node):
        value = _integer(child)
        if value is None:
            yield from _literals(child)
        elif value >= _SMALLEST_LITERAL and not isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
            yield f"literal_{value}", value, child


def _integer(node: ast.AST) -> int | None:
    """The value of arithmetic on integer literals, such as `2 ** 14`."""
    parts = list(ast.walk(node))
    if not isinstance(node, ast.expr) or not all(isinstance(part, _ARITHMETIC) for part in parts):
        return None
    if any(type(part.value) is not int for part in parts if isinstance(part, ast.Constant)):
        return None
    value = eval(compile(ast.Expression(node), "<size>", "eval"))
    return value if isinstance(value, int) else None
