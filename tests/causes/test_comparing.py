"""The comparison that dynamo's guards, logs, `jit` and JAX share."""

import pytest

from inspector.causes.misses import Miss, fold, nearest
from inspector.causes.tensors import TensorFacts
from inspector.causes.values import Facts, compare
from inspector.model import Path

pytestmark = pytest.mark.portable


def changes(old, new, name="x"):
    return compare(Path.of(name), old, new)


def tensor(sizes, strides, dtype="float32"):
    return Facts(TensorFacts(sizes, strides, dtype))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (tensor((2, 3), (3, 1)), tensor((2, 5), (5, 1)), [("shape", 3, 5)]),
        (tensor((None, 3), (3, 1)), tensor((9, 3), (3, 1)), []),
        (tensor((2, 3), (3, 1)), tensor((2, 3), (1, 2)), [("stride", (3, 1), (1, 2))]),
        (tensor((2,), (1,)), tensor((2, 1), (1, 1)), [("rank", (2,), (2, 1))]),
        (Facts(length=2, value="[1, 2]"), Facts(length=3, value="[1]"), [("container", 2, 3)]),
        (Facts(value="'1'"), Facts(value="1.5"), [("value", "1", 1.5)]),
        (Facts(length=2), Facts(value="1"), []),
    ],
)
def test_only_independent_changes_are_causes(old, new, expected):
    assert [(cause.kind, cause.old, cause.new) for cause in changes(old, new)] == expected


def test_the_nearest_entry_has_the_fewest_changes_and_is_the_most_recent():
    (value,) = changes(Facts(value="1"), Facts(value="2"))
    (kind,) = changes(Facts(type="int"), Facts(type="str"))
    misses = [
        Miss("two", [value] * 2),
        Miss("type", [kind]),
        Miss("a", [value]),
        Miss("b", [value]),
    ]
    assert nearest(misses).entry == "a"
    assert nearest([Miss("hides its causes", []), misses[0]]).entry == "two"
    assert nearest([misses[2], Miss("fits", [])], may_hit=True).entry == "fits"


def test_one_change_to_many_attributes_is_one_cause():
    old, new = tensor((2,), (1,)), tensor((2,), (1,), "float16")
    names = ["self.a.weight", "self.b.weight", "self.bias", "x"]
    folded = fold(cause for name in names for cause in changes(old, new, name))
    assert [(cause.name, len(cause.also)) for cause in folded] == [("self.bias", 2), ("x", 0)]
