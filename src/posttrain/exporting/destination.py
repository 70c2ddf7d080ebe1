"""Puts an export in its place, whole or not at all, and never over something else."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors

_MAX_SIGNED_BYTES = 1 << 24


def signed(text: str) -> bytes:
    """Puts a comment first, by which a later export can tell that nobody has edited the file."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"# Written by `posttrain export`, which replaces it only if unedited: {digest}\n{text}".encode()


def is_replaceable(path: Path) -> bool:
    """It is if nothing is there, or a file that is still as `signed` made it."""
    if not os.path.lexists(path):
        return True
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_SIGNED_BYTES:
            return False
        contents = path.read_bytes()
        return contents == signed(contents.partition(b"\n")[2].decode())
    except (OSError, UnicodeDecodeError):
        return False


@dataclass(frozen=True)
class Destination:
    path: Path
    is_file: bool

    @property
    def card(self) -> Path:
        return self.path.with_name(f"{self.path.name}.md") if self.is_file else self.path / "README.md"

    def require_free(self) -> None:
        with self._explaining():
            if self.is_file and self.path.is_dir():
                raise UserError(
                    f"--out {self.path} is a folder. Name a file, such as {self.path}/model.gguf."
                )
            for path in (self.path, self.card):
                if path.exists() and not (path == self.path and path.is_dir() and not any(path.iterdir())):
                    raise UserError(f"{path} already exists. Delete it, or use another --out.")

    @contextmanager
    def writing(self) -> Iterator["Destination"]:
        """Yields where to write the model and its card. They take their names if the block succeeds."""
        with self._explaining(), self._locked(), ExitStack() as stack:
            self.require_free()
            if self.is_file:
                draft = stack.enter_context(durable.scratch_folder(durable.partial(self.path)))
                unfinished = Destination(draft / self.path.name, is_file=True)
                yield unfinished
                self.require_free()  # writing can take minutes
                others = sorted({*draft.iterdir()} - {unfinished.path, unfinished.card})
                for path in (self.path.with_name(each.name) for each in others):
                    if not is_replaceable(path):
                        raise UserError(f"{path} already exists. Move it, or use another --out.")
                for path in (unfinished.path, unfinished.card, *others):
                    durable.publish(path, self.path.with_name(path.name))
            else:
                yield Destination(stack.enter_context(durable.replacing_folder(self.path)), is_file=False)
                self.require_free()

    def size(self) -> int:
        return sum(each.stat().st_size for each in ([self.path] if self.is_file else self.path.rglob("*")))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Two exports to one path would share their unfinished files."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        path = self.path.with_name(f".{self.path.name}.lock")
        try:
            lock = FileLock(path).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another command is writing {self.path}. Use another --out.") from None
        try:
            with lock:
                yield
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with explaining_storage_errors(f"write --out {self.path}"):
                yield
        except OSError as error:  # a file in the place of a folder; or a full disk, which numpy does not name
            raise UserError(
                f"Cannot write --out {self.path}: {error}. Check the path, and the free space."
            ) from error
