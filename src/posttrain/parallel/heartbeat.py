"""Ends this process soon after another has gone, whatever this one is computing or waiting for.

It ends without clean-up, which the folders are built to survive.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

BEAT_SECONDS = 1.0
SILENCE = timedelta(minutes=2)
"""After which a machine that closed no connection, having lost power or its network, counts as gone."""

_GRACE_BEATS = 3  # in which to finish, when all are ending for the same reason
_FAILED, _INTERRUPTED = 1, 130


class Heartbeat:
    def __init__(self) -> None:
        self._group = distributed.new_group(backend="gloo", timeout=SILENCE)
        self._in_command, self._status = False, _FAILED
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._in_command = True
        try:
            yield
        except KeyboardInterrupt:
            self._status = _INTERRUPTED
            raise
        finally:
            self.stand_down()

    def stand_down(self) -> None:
        """This process is ending of its own accord, and may take its time."""
        self._in_command = False

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            time.sleep(_GRACE_BEATS * BEAT_SECONDS)  # if a process has gone, the next beat says so plainly
            raise

    def _beat(self) -> None:
        beats_alone = 0
        while True:
            leaving = self._leaving.wait(BEAT_SECONDS)
            state = torch.tensor([not leaving, self._status if leaving else 0])
            try:
                distributed.all_reduce(state, distributed.ReduceOp.MAX, self._group)
            except RuntimeError:
                if self._leaving.is_set():
                    return
                _abandon("was killed, or cannot be reached", _FAILED)
            any_stays, status_of_leaver = state.tolist()
            if not any_stays:
                return
            beats_alone = beats_alone + 1 if status_of_leaver and self._in_command else 0
            if beats_alone > _GRACE_BEATS:
                _abandon(
                    "was interrupted" if status_of_leaver == _INTERRUPTED else "failed", status_of_leaver
                )

    def _leave(self) -> None:
        """Together: a launcher ends them all once one has failed, perhaps before the leader says why."""
        self._leaving.set()
        self._thread.join()
        distributed.destroy_process_group()
        # Only this ends the group's threads. One that frees a tensor while Python shuts down aborts it.
        del self._group


def _abandon(what_happened: str, status: int) -> NoReturn:
    print(
        f"error: Another process {what_happened}, so process {distributed.get_rank()} stops too. "
        "Run the same command to resume.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(status)
