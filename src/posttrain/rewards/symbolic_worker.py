"""The process behind `symbolic`: math-verify, with guards against the wrong answers that it accepts.

It runs as a script, reads one JSON line `[given, gold]` at a time, and answers `true` or `false`.
"""

# mypy: disable-error-code="import-untyped"

import contextlib
import fcntl
import json
import logging
import os
import re
import resource
import signal
import sys
import warnings
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# Its own removal of units is off: that reads 2m and 2t as 2.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, nits=True),
)
_NUMBER_BASE = re.compile(r"\d_\{?(\d+)")


def equivalent(given_text: str, gold_text: str) -> bool:
    bases = [_NUMBER_BASE.findall(text) for text in (given_text, gold_text)]
    if all(bases) and bases[0] != bases[1]:  # the parser drops them
        return False
    given, gold = _parse(given_text), _parse(gold_text)
    if given is None or gold is None:
        return given_text.replace(" ", "") == gold_text.replace(" ", "")
    if isinstance(given, sympy.Eq) and isinstance(gold, sympy.Eq):
        return _same_equation(given, gold)
    accepted = verify(gold, given, timeout_seconds=None, allow_set_relation_comp=True)
    return accepted and _same_sizes(given, gold)


def _parse(text: str) -> Any:
    found = parse(f"$\\boxed{{{text}}}$", [_LATEX], "no_fallback", "first_match", parsing_timeout=0)
    return found[0] if found else None


def _same_equation(given: Any, gold: Any) -> bool:
    """One must be a multiple of the other. math-verify takes 5x - y + 1 = 0 for 2x + y = 0."""
    if given.lhs == gold.lhs:
        return verify(gold.rhs, given.rhs, timeout_seconds=None) and _same_sizes(given.rhs, gold.rhs)
    ratio = sympy.simplify(sympy.nsimplify((given.lhs - given.rhs) / (gold.lhs - gold.rhs), rational=True))
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _same_sizes(given: Any, gold: Any) -> bool:
    """math-verify's tolerance is absolute, so to it all tiny values are equal. This one is relative."""
    symbols = sorted(given.free_symbols | gold.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 6 * index, 13) for index, symbol in enumerate(symbols)}
    ours, theirs = sorted(_sizes(given, point)), sorted(_sizes(gold, point))
    if len(ours) != len(theirs):  # different forms, such as an interval and an inequality
        return True
    return all(abs(a - b) <= b / 10**5 for a, b in zip(ours, theirs, strict=True))


def _sizes(value: Any, point: dict[Any, Any]) -> list[Any]:
    """The magnitude at `point` of each finite entry of a formula, tuple, set, interval or matrix."""
    if isinstance(value, sympy.Eq):
        return _sizes(value.rhs, point)
    if isinstance(value, sympy.MatrixBase | sympy.Tuple | sympy.Set):
        entries = value.flat() if isinstance(value, sympy.MatrixBase) else value.args
        return [size for entry in entries for size in _sizes(entry, point)]
    if not isinstance(value, sympy.Expr):
        return []
    try:
        size = abs(value.doit().subs(point).evalf(30, strict=True))
    except sympy.PrecisionExhausted:  # its terms cancel
        size = sympy.S.Zero
    return [size] if size.is_Number and size.is_finite else []


def main(lifeline: int, cpu_seconds: float, memory_bytes: int) -> None:
    # Both signals kill by default, which takes effect even in the middle of a C call.
    for number in (signal.SIGIO, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout.fileno(), sys.stderr

    equivalent(r"\frac{\sqrt{8}}{2} + \sin x", r"\sqrt{2} + x^2")  # loads the parser before the clock starts
    os.write(replies, b"true\n")
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = equivalent(*json.loads(line))
        except Exception:  # sympy raises errors of every kind on nonsense
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, json.dumps(verdict).encode() + b"\n")


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
