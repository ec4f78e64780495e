"""What an expression's syntax says about running it where it did not run before."""

import libcst as cst
from libcst import matchers as m

from inspector.fixing.source import callee_name, code, inside

_NAMESPACES = ("torch", "F", "torch.nn.functional", "nn.functional", "torch.linalg")
# These have a finite value and gradient wherever their operands are finite.
_TOTAL = {"abs", "neg", "sign", "sin", "cos", "tanh", "erf", "square", "add", "sub", "mul"}
_TOTAL |= {"sigmoid", "relu", "gelu", "silu", "elu", "leaky_relu", "softplus", "softmax"}
_TOTAL |= {"clamp", "clamp_min", "clamp_max", "clip", "round", "floor", "ceil", "trunc", "where"}
_TOTAL |= {"maximum", "minimum", "clone", "detach", "float", "double", "half", "to", "cumsum"}
_TOTAL |= {"zeros_like", "ones_like", "full_like", "nan_to_num", "isnan", "isfinite", "log_softmax"}
_PARTIAL = {"div", "log", "log1p", "log2", "log10", "exp", "expm1", "sqrt", "rsqrt", "pow", "tan"}
_REDUCING = {"sum", "mean", "max", "min", "amax", "amin", "any", "all", "numel", "size", "tensor"}
_REDUCING_PARTIAL = {"norm", "vector_norm", "std", "var"}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "cumsum"}
_DIVISIONS = (cst.Divide, cst.FloorDivide, cst.Modulo, cst.Power)


def is_pure(node: cst.CSTNode) -> bool:
    """Whether it can neither raise for some data, nor draw random numbers, nor write."""
    known = _TOTAL | _PARTIAL | _REDUCING | _REDUCING_PARTIAL
    indices = (each.value for each in inside(node, cst.Index))
    return (
        all(callee_name(each) in known for each in inside(node, cst.Call))
        and not any(
            each.keyword and each.keyword.value in ("out", "inplace")
            for each in inside(node, cst.Arg)
        )
        and all(is_constant(each) or code(each) in ("None", "...") for each in indices)
        and not inside(node, cst.NamedExpr)
        # Integers cannot be divided by 0, which is often what a branch is there to prevent.
        and not any(
            isinstance(each.operator, cst.FloorDivide | cst.Modulo) and not is_constant(each.right)
            for each in inside(node, cst.BinaryOperation)
        )
    )


def is_total(node: cst.CSTNode) -> bool:
    """Where this fails, `torch.where` can turn the gradient of the unused side into NaN."""
    for each in inside(node, cst.BinaryOperation):
        is_whole = isinstance(each.right, cst.Integer)
        is_safe = is_whole if isinstance(each.operator, cst.Power) else is_constant(each.right)
        if isinstance(each.operator, _DIVISIONS) and not is_safe:
            return False
    return all(callee_name(each) in _TOTAL | _REDUCING for each in inside(node, cst.Call))


def writes_into(scope: cst.CSTNode, name: str) -> list[cst.CSTNode]:
    """The places that write into a variable's tensor, or into a part of it."""
    own = m.Name(name) | m.Subscript(m.Name(name))
    writes = (
        m.AugAssign(target=own)
        | m.AssignTarget(m.Subscript(m.Name(name)))
        | m.Call(m.Attribute(own, m.Name(m.MatchRegex(r"[a-z]\w*_"))))
        | m.Arg(own, keyword=m.Name("out"))
    )
    return list(m.findall(scope, writes))


def casts(node: cst.CSTNode) -> set[str]:
    """The dtypes that it asks for by name."""
    found = set()
    for call in inside(node, cst.Call):
        if (name := callee_name(call)) in ("float", "double", "half", "to"):
            found.add(" ".join([name, *(code(each.value) for each in call.args)]))
        found |= {code(a.value) for a in call.args if a.keyword and a.keyword.value == "dtype"}
    return found


def is_constant(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.UnaryOperation):
        return is_constant(node.expression)
    return isinstance(node, cst.BaseNumber)


def operands(node: cst.BaseExpression) -> list[cst.BaseExpression] | None:
    """Those of an operation that works on each element apart. None for anything else."""
    match node:
        case cst.UnaryOperation(operator=cst.Minus() | cst.Plus()):
            return [node.expression]
        case cst.BinaryOperation() if not isinstance(node.operator, cst.MatrixMultiply):
            return [node.left, node.right]
        case cst.Call() if callee_name(node) in (_TOTAL | _PARTIAL) - _ALONG_AN_AXIS:
            return receiver(node) + [each.value for each in node.args if not each.keyword]
    return None


def receiver(call: cst.Call) -> list[cst.BaseExpression]:
    """The tensor whose method is called, if there is one."""
    func = call.func
    is_method = isinstance(func, cst.Attribute) and code(func.value) not in _NAMESPACES
    return [func.value] if is_method else []  # type: ignore[attr-defined]


def shapers(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The values whose shapes broadcast to that of the result."""
    if (parts := operands(node)) is None:
        return [] if is_constant(node) else [node]
    return [each for part in parts for each in shapers(part)]
