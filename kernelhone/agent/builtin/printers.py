"""Prints expressions in each language. The templates print the loops around them."""

import math
from typing import ClassVar

from kernelhone.agent.builtin import ir
from kernelhone.agent.builtin.ir import Buffer, Expr
from kernelhone.agent.builtin.kernel import Kernel

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BINDING = {"add": 1, "sub": 1, "mul": 2, "div": 2}


class Printer:
    divide: ClassVar[str]
    widen: ClassVar[str]  # turns a 32-bit coordinate into an offset
    forms: ClassVar[dict[str, str]]  # any other operation is an infix operator

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def offset(self, buffer: Buffer, x: str = "x", r: str = "r") -> str:
        return self.kernel.layout.offset(buffer, x, r, self.divide, self.widen)

    def value(self, expr: Expr) -> str:
        """`expr` by its variable, if it has one."""
        return self.variable(expr) if expr in self.kernel.names else self.definition(expr)

    def definition(self, expr: Expr) -> str:
        if expr.op == "constant":
            value = float(expr.detail)
            return self.literal(value * math.inf if abs(value) > ir.FLOAT_MAX else value)
        if expr.op == "let":
            return self.value(expr.args[0])
        if expr.op == "word":
            return self.word(expr.args[0], expr.detail)
        if expr.op not in self.forms:
            left, right = (
                self._operand(arg, _BINDING.get(expr.op, 0) + side) for side, arg in enumerate(expr.args)
            )
            return f"{left} {_INFIX[expr.op]} {right}"
        form = self.forms[expr.op]
        return form.format(*map(self.value if form.endswith(")") else self._operand, expr.args))

    def _operand(self, expr: Expr, binding: int = 3) -> str:
        """`expr`, in brackets unless it holds together at least as tightly as `binding`."""
        bare = expr in self.kernel.names or expr.op == "word" or self.forms.get(expr.op, "").endswith(")")
        bare |= _BINDING.get(expr.op, -1) >= binding
        text = self.value(expr)
        return text if bare or (expr.op == "constant" and text[0] != "-") else f"({text})"

    def literal(self, value: float) -> str:
        raise NotImplementedError

    def variable(self, expr: Expr) -> str:
        return self.kernel.names[expr]

    def word(self, reduction: Expr, word: str) -> str:
        raise NotImplementedError


class CudaPrinter(Printer):
    divide, widen = "/", "Index({})"
    types: ClassVar = {
        "float32": "float",
        "float16": "__half",
        "bfloat16": "__nv_bfloat16",
        "bool": "bool",
        "uint8": "unsigned char",
        "int32": "int",
        "int64": "long long",
    }
    forms: ClassVar = {
        **{
            op: f"{op}f({{}})"
            for op in ("log", "log1p", "expm1", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos")
        },
        "div": "divide({}, {})",
        "exp": "__expf({})",
        "abs": "fabsf({})",
        "floor": "floorf({})",
        "pow": "powf({}, {})",
        "max": "maximum({}, {})",
        "min": "minimum({}, {})",
        "neg": "-{}",
        "not": "!{}",
        "and": "{} && {}",
        "or": "{} || {}",
        "where": "{} ? {} : {}",
        "index": "float(position)",
        "float16": "float(__half({}))",
        "bfloat16": "float(__nv_bfloat16({}))",
    }

    def literal(self, value: float) -> str:
        if math.isfinite(value):
            return f"{value if abs(value) > 1e-45 else value * 0.0}f"
        return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"

    def variable(self, expr: Expr) -> str:
        kernel, name = self.kernel, self.kernel.names[expr]
        if expr.op == "scalar" or kernel.layout.schedule == "window":
            return name
        if not kernel.is_inner(expr):
            return name + "[k]" * (kernel.layout.schedule == "columns")
        return f"float({name}{'[i]' * (expr.detail in kernel.streams)}[k])" if expr.op == "load" else name

    def word(self, reduction: Expr, word: str) -> str:
        lane = {"rows": "[0]", "columns": "[k]"}.get(self.kernel.layout.schedule, "")
        text = f"{self.kernel.names[reduction]}{lane}.{word}"
        return f"__float_as_int({text})" if word == "place" else text


class TritonPrinter(Printer):
    divide, widen = "//", "{}.to(INDEX)"
    forms: ClassVar = {
        **{op: f"tl.{op}({{}})" for op in ("exp", "log", "sqrt", "rsqrt", "erf", "abs", "floor")},
        **{op: f"libdevice.{op}({{}})" for op in ("log1p", "expm1", "tanh", "sin", "cos")},
        "pow": "libdevice.pow({}, {})",
        "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
        "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
        "neg": "-{}",
        "not": "~{}",
        "and": "{} & {}",
        "or": "{} | {}",
        "where": "tl.where({}, {}, {})",
        "index": "r.to(tl.float32)",
        "float16": "({}).to(tl.float16).to(tl.float32)",
        "bfloat16": "({}).to(tl.bfloat16).to(tl.float32)",
    }

    def literal(self, value: float) -> str:
        return repr(value) if math.isfinite(value) else f'float("{value}")'

    def word(self, reduction: Expr, word: str) -> str:
        return f"{self.kernel.names[reduction]}_{word}"

    def state(self, reduction: Expr) -> list[tuple[str, str, str]]:
        """Each word's variable, its value for no elements, and its value for this one."""
        kind = reduction.detail[0]
        alone = ir.single(kind, self.value(reduction.args[0]), "1.0", "0.0", "r.to(tl.int32)")
        words = zip(ir.STATES[kind].items(), alone, strict=True)
        return [(self.word(reduction, word), self.literal(empty), value) for (word, empty), value in words]
