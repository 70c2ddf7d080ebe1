"""Writes that a kill or a power cut leaves either undone or whole."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def partial(path: Path) -> Path:
    """Returns the hidden name under which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


def previous(path: Path) -> Path:
    """Returns the hidden name that an old folder has while a new one replaces it."""
    return path.with_name(f".{path.name}.previous")


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems have no such flush
            raise
    finally:
        os.close(descriptor)


def publish(source: Path, target: Path) -> None:
    """Give something finished its real name."""
    sync(source)
    source.replace(target)
    sync(target.parent)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield where to write. It becomes `path` if the block succeeds."""
    try:
        yield partial(path)
        publish(partial(path), path)
    finally:
        partial(path).unlink(missing_ok=True)


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing_file(path) as unfinished:
        unfinished.write_bytes(contents)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder and removes it afterwards. Whatever a killed process left there is cleared."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def replacing_folder(path: Path, retire: Callable[[Path], None] = Path.rmdir) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` if the block succeeds. `retire` removes the old one."""
    settle_folder(path, retire)
    with scratch_folder(partial(path)) as folder:
        yield folder
        for entry in folder.rglob("*"):
            sync(entry)
        try:
            if path.exists():
                path.replace(previous(path))
            publish(folder, path)
        finally:
            settle_folder(path, retire)


def settle_folder(path: Path, retire: Callable[[Path], None]) -> None:
    """Finishes or undoes a replacement, which takes two renames and so may have been cut short."""
    if not previous(path).exists():
        return
    if path.exists():
        retire(previous(path))
    else:
        previous(path).replace(path)
