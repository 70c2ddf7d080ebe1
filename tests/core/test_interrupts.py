import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from posttrain.core.interrupts import deferred_interrupt


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_waits_and_the_second_does_not(number, caplog):
    handler = signal.getsignal(number)
    with deferred_interrupt() as interrupt:
        assert not interrupt.requested
        signal.raise_signal(number)
        assert interrupt.requested
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(number)
    assert "save and stop after this step" in caplog.text
    assert signal.getsignal(number) == handler


def test_a_launchers_echo_of_sigterm_is_no_second_signal():
    with deferred_interrupt(launched=True):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN])
def test_hang_ups_ask_to_save_unless_they_are_ignored(handler):
    before = signal.signal(signal.SIGHUP, handler)
    with deferred_interrupt() as interrupt:
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert interrupt.requested == (handler != signal.SIG_IGN)


def test_another_thread_may_use_it():
    def work():
        with deferred_interrupt() as interrupt:
            return interrupt.requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is False
