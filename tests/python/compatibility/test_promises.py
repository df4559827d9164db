"""Schemas, signatures and options may grow, and never break. record.py records their growth."""

import pytest

from compatibility import promises


@pytest.mark.parametrize("kind", promises.KINDS)
def test_nothing_recorded_is_broken(kind):
    current, keeps = promises.KINDS[kind]
    assert promises.recorded(kind)
    broken = promises.breaks(promises.recorded(kind), current(), keeps)
    assert not broken, "\n\n".join(broken)


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("n::f(Tensor X, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z)", True),
        ("n::f(Tensor X, Tensor? B=None, *, int k=0, int m=1) -> (Tensor Y, Tensor Z)", True),
        ("n::f(Tensor X, Tensor? B=None, *, int k=0, int m) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B=None, *, int m=1, int k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B=None, *, int k=1) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B=None, *, float k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B, *, int k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, *, Tensor? B=None, int k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor x, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor(a!) X, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B=None) -> (Tensor Y, Tensor Z)", False),
        ("n::f(Tensor X, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z, Tensor C)", False),
        ("n::g(Tensor X, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z)", False),
    ],
)
def test_which_changes_of_a_schema_are_allowed(new, allowed):
    old = "n::f(Tensor X, Tensor? B=None, *, int k=0) -> (Tensor Y, Tensor Z)"
    assert (promises.breaks([old], [new], promises.keeps_schema) == []) == allowed


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("m.f(x, b=None, *, k=0)", True),
        ("m.f(x, b=None, c=1, *, j=2, k=0)", True),
        ("m.f(x=None, b=None, k=0)", True),
        ("m.f(x, c=1, b=None, *, k=0)", False),
        ("m.f(x, b=None, *, k=0, j)", False),
        ("m.f(x, b=None, *, k=1)", False),
        ("m.f(x, b, *, k=0)", False),
        ("m.f(x, *, b=None, k=0)", False),
        ("m.f(x, /, b=None, *, k=0)", False),
        ("m.f(y, b=None, *, k=0)", False),
        ("m.f(x, b=None)", False),
        ("m.g(x, b=None, *, k=0)", False),
    ],
)
def test_which_changes_of_a_signature_are_allowed(new, allowed):
    old = "m.f(x, b=None, *, k=0)"
    assert (promises.breaks([old], [new], promises.keeps_signature) == []) == allowed
