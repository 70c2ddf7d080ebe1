"""Users' functions, kept loaded in a worker and called under a time limit."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from posttrain.core.errors import UserError
from posttrain.rewards import user_code
from posttrain.rewards.user_code import Address, Failure, Reply, UserFunction
from posttrain.rewards.worker import Lost, TimedOut, Worker

Call = tuple[UserFunction, dict[str, Any]]

LEAST_LOADING_SECONDS = 60.0
MOST_LOSSES = 3
"""A function that hangs or crashes this often in one batch is not tried on the rest of it."""


class Host:
    def __init__(self, seconds: float, flag: str) -> None:
        """Each call may take `seconds`, which the user sets with `flag`."""
        self._worker, self._seconds, self._flag = Worker(), seconds, flag
        self._functions: list[UserFunction] = []

    def load(self, address: Address) -> UserFunction:
        self._ensure_running()
        function = self._load(address)
        for other in self._functions:
            for name, digest in function.imported.items():
                if other.imported.get(name, digest) != digest:
                    raise UserError(
                        f"{other.address.module} and {address.module} each import a different module named "
                        f"{name}, and Python can hold only one. Rename one of them."
                    )
        self._functions.append(function)
        return function

    def call_each(self, calls: Sequence[Call]) -> list[Reply]:
        """A reply to each. A hang or a crash fails the call that caused it, and the rest are made again."""
        replies: dict[int, Reply] = {}
        losses = Counter[Address]()
        # With the async calls last, the first call without a reply is the one that is running.
        waiting = sorted(range(len(calls)), key=lambda at: calls[at][0].is_async)
        addresses = [function.address for function, _ in calls]
        while waiting := [at for at in waiting if at not in replies]:
            try:
                self._ensure_running()
            except UserError as error:
                replies |= dict.fromkeys(waiting, Reply(Failure(str(error))))
                break
            sent = {at: self._worker.submit(user_code.call, addresses[at], calls[at][1]) for at in waiting}
            try:
                for at, request in sent.items():
                    replies[at] = self._worker.wait(request, self._seconds, _label(addresses[at]))
            except Lost as lost:
                culprit = addresses[at]
                replies |= {other: request.result() for other, request in sent.items() if request.done()}
                replies[at] = failed = Reply(Failure(f"{culprit.name} {self._explained(lost)}"))
                losses[culprit] += 1
                if losses[culprit] == MOST_LOSSES:
                    replies = {other: failed for other in waiting if addresses[other] == culprit} | replies
        return [replies[at] for at in range(len(calls))]

    def close(self) -> None:
        self._worker.stop()

    def _ensure_running(self) -> None:
        if self._worker.is_running:
            return
        self._worker.start()
        try:
            for known in self._functions:
                if self._load(known.address) != known:
                    raise UserError(f"{known.address.module} has been edited since the command began")
        except UserError:
            self._worker.stop(gently=False)
            raise

    def _load(self, address: Address) -> UserFunction:
        request = self._worker.submit(user_code.load, address)
        try:
            return self._worker.wait(
                request, max(self._seconds, LEAST_LOADING_SECONDS), f"{address.module} to load"
            )
        except Lost as lost:
            raise UserError(f"{address.module} failed to load: it {self._explained(lost)}.") from None

    def _explained(self, lost: Lost) -> str:
        return f"{lost} ({self._flag} sets the limit)" if isinstance(lost, TimedOut) else str(lost)


def _label(address: Address) -> str:
    return f"{address.name} in {address.module}"
