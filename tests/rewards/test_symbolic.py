import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from posttrain.rewards import Grade, grade, symbolic

TOWER = r"9^{9^{9^9}}"


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{2^{10}}", "1024"),
        (r"The answer is $\sqrt{8}$.", r"2\sqrt2"),
        (r"So the length is $2\sqrt{2}$ cm.", r"\sqrt{8}"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\\frac{\\sqrt{2}}{2}"),
        (r"\boxed{1.414214}", r"\sqrt{2}"),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{99}}"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        (r"\boxed{y = -2x}", "2x+y=0"),
        (r"\boxed{y = 3 + 2x}", "y = 2x + 3"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)"),
        (r"\boxed{-2} and \boxed{1}", "1,-2"),
        (r"\boxed{30, 19}", r"19 \text{ and } 30"),
        (r"\boxed{x > 5}", r"(5,\infty)"),
        (r"\boxed{7i - 2}", "-2 + 7i"),
        (r"\boxed{\begin{pmatrix} 0.2 \\ 0 \end{pmatrix}}", r"\begin{pmatrix} 1/5 \\ 0 \end{pmatrix}"),
        ("The area is 12π.", r"12\pi"),
    ],
)
def test_equal_formulas_are_accepted(response, gold):
    assert grade(response, gold).correct


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"\boxed{\frac{1}{2^{98}}}", r"\frac{1}{2^{99}}"),
        (r"\boxed{\frac{x}{2^{98}}}", r"\frac{x}{2^{99}}"),
        (r"\boxed{(1, 2^{-98})}", r"(1, 2^{-99})"),
        (r"\boxed{5x-y+1=0}", "2x+y=0"),
        (r"\boxed{x=x}", "2x+y=0"),
        (r"The answer is $2\sqrt{3}$", "2"),
        (r"It is $2 \sqrt{3}$", "3"),
        (r"\boxed{2}", "2t"),
        (r"\boxed{52_9}", "52_8"),
        (r"\boxed{(2, 1)}", "(1, 2)"),
        (r"\boxed{[3, 4]}", "(3, 4]"),
        (r"\boxed{\sqrt{2}} or \boxed{\sqrt{3}}", r"\sqrt{3}"),
        (r"\boxed{\pm\sqrt{3}}", r"\sqrt{3}"),
        (r"\boxed{\frac{\sqrt{3}}}", r"\sqrt{3}"),
    ],
)
def test_different_formulas_are_rejected(response, gold):
    result = grade(response, gold)
    assert not result.correct
    assert not result.timed_out


def test_an_endless_formula_times_out_in_a_thread_and_grading_goes_on(caplog):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(grade, [rf"\boxed{{{TOWER}}}", r"\boxed{3^0}", r"\boxed{3^1}"], [1, 1, 1]))
    assert results[0] == Grade(correct=False, extracted=TOWER, timed_out=True)
    assert [result.correct for result in results[1:]] == [True, False]
    assert "time limit" in caplog.text


@pytest.mark.slow
def test_start_up_does_not_count_against_the_limit():
    script = r"""
from posttrain.rewards import grade, symbolic
symbolic.CPU_SECONDS = 0.2  # less than importing sympy takes
assert grade(r"\boxed{2^3}", 8).correct
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_gets_its_own_worker():
    assert symbolic.equivalent("2^5", "32")
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if symbolic.equivalent("2^6", "64") else 1)
        finally:
            os._exit(1)
    assert not symbolic.equivalent("2^6", "65")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker runs on to its time limit")
def test_a_busy_worker_is_limited_in_memory_and_dies_with_its_parent():
    script = rf"""
from posttrain.rewards import symbolic
symbolic.CPU_SECONDS = 100
print(symbolic.equivalent("2^3", "8"), flush=True)
symbolic.equivalent("{TOWER}", "1")
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"True\n"
        [worker] = psutil.Process(parent.pid).children()
        limit, _ = worker.rlimit(psutil.RLIMIT_AS)
        idle = worker.cpu_times().user
        while worker.cpu_times().user < idle + 0.3:
            time.sleep(0.05)
        parent.kill()
        parent.communicate(timeout=30)  # the worker shares standard error, which ends only when it does
    assert limit == 2**30
