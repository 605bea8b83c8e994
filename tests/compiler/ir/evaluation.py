"""The value of a symbolic size, for checking what the compiler has made of it."""

import math

from tvm_ep.compiler.ir.sizes import Polynomial, SizeFunction, Symbol

N, M = Symbol("n"), Symbol("m")


def evaluate(size, values):
    """As the generated code does, with no simplification."""
    if isinstance(size, int):
        return size
    if isinstance(size, Polynomial):
        terms = size.terms.items()
        return sum(c * math.prod(evaluate(atom, values) for atom in atoms) for atoms, c in terms)
    if isinstance(size, SizeFunction):
        a, b = evaluate(size.left, values), evaluate(size.right, values)
        return {"minimum": min(a, b), "maximum": max(a, b), "floordiv": a // max(b, 1)}[size.name]
    return values[size]
