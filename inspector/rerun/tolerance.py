"""The rule for what counts as rounding. It imports nothing, since each repro holds a copy."""

INFINITY = float("inf")
#: By type: the relative tolerance, how far a rerun moves an operand, and what may flush to zero.
PRECISIONS = {
    "float64": (1e-9, 1e-12, 1e-307),
    "float32": (1e-4, 2e-6, 1e-37),
    "float16": (4e-3, 1e-3, 2e-7),
    "bfloat16": (3e-2, 8e-3, 1e-37),
    "float8": (0.25, 0.125, 2e-3),
}
_REAL_PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
#: An element may be off by this many times what a rerun moves it, in any of this many reruns.
MARGIN, RERUNS = 8, 8


def precision_of(dtype: object) -> str:
    """The key in `PRECISIONS` for a dtype of torch or NumPy. Empty for one that is exact."""
    name = str(dtype).removeprefix("torch.").partition("_")[0]
    if name in ("float", "complex", "float128", "complex256"):
        return "float64"
    return _REAL_PARTS.get(name, name if name in PRECISIONS else "")


def mismatches(expected, actual, precision, noises=()):  # type: ignore[no-untyped-def]
    """Which elements differ by more than rounding, for wide arrays of torch or of NumPy.

    Each element is judged by its own size, so that no large one excuses a small one. Where
    terms cancel, that is too strict. `noises` gives arrays of the error that rounding was seen to
    cause in each element, and is read only as far as needed.
    """
    wrong = (actual != expected) & ((actual == actual) | (expected == expected))
    if not precision:
        return wrong
    tolerance, _, tiny = PRECISIONS[precision]
    error = abs(actual - expected)
    wrong = wrong & ~((error <= tolerance * abs(expected) + tiny) & (error < INFINITY))
    doubtful = wrong & (error < INFINITY)
    for noise in noises if doubtful.any() else ():
        wrong = wrong & ~((error <= noise) & (noise < INFINITY))
        if not (wrong & doubtful).any():
            break
    return wrong
