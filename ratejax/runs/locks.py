"""A lock between processes that no kill can leave held."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

_LEASE_SECONDS = 30.0


class InUseError(OSError):
    """Another live process holds the lock."""


def _acquired(path: Path, wait: bool) -> filelock.BaseFileLock:
    # filelock's own fallback is a plain file, which a resume on another host cannot clear.
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=wait)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
        # A live holder renews its lease, so watching for longer than one tells it from a dead one.
        lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(timeout=-1 if wait else 1.5 * _LEASE_SECONDS)
    return lock


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold the lock in a file: by `flock`, or by a lease on a file system that has none."""
    try:
        lock = _acquired(path, wait)
    except filelock.Timeout:
        raise InUseError(
            f"Another process is training in {path.parent}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
