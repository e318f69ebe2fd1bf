"""A pytest plugin that reads what each test calls, directly or through helpers, to keep the marks right.

A test that starts a process, compiles or takes two threads gets the mark `slow`. One that trains the dense
reference gets the mark `equivalence`, so that `make untrained` checks it even if its author forgot.
"""

import inspect
from functools import cache
from types import CodeType

import pytest

_SLOW_NAMES = {"launch", "run_over", "run_python", "run_ranks", "subprocess"}
_TRAINING_COMPARISONS = {"assert_trained_alike", "train_both"}


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item.function) or "two_threads" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if trains_the_reference(item.function):
            item.add_marker(pytest.mark.equivalence)


@cache
def is_slow(test):
    return any(
        _names_in(function.__code__) & _SLOW_NAMES or ".compile(" in _source(function)
        for function in _functions_reached(test)
    )


@cache
def trains_the_reference(test):
    return any(
        _names_in(function.__code__) & _TRAINING_COMPARISONS or "reference.optimizer(" in _source(function)
        for function in _functions_reached(test)
    )


_source = cache(inspect.getsource)


def _names_in(code):
    """Return the global names and attributes that some code reads, its inner functions included."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _functions_reached(test):
    """Return a test, and the functions under tests/ that it names or that those name in turn."""
    reached, waiting = set(), [test.hypothesis.inner_test if hasattr(test, "hypothesis") else test]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function not in reached:
            reached.add(function)
            waiting += _helpers_named_by(function)
    return reached


def _helpers_named_by(function):
    """Return the helpers that a function names as globals, or as members of a global class or module."""
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    owners = [
        value for value in named if (inspect.ismodule(value) or inspect.isclass(value)) and _is_ours(value)
    ]
    named += [vars(owner).get(name) for owner in owners for name in names]
    return [value for value in named if inspect.isfunction(value) and _is_ours(value)]


def _is_ours(value):
    return (value.__name__ if inspect.ismodule(value) else value.__module__).startswith("tests.")
