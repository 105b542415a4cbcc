"""Whether data fits in memory, asked before it is read."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def _limits() -> Iterator[int]:
    """What a container or Slurm allows this process's control group and those above it."""
    listing = _ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controllers):
            own = PurePosixPath(group.lstrip("/"))
            for folder in own, *own.parents:
                path = _ROOT / "sys/fs/cgroup" / controllers / folder / name
                if path.exists() and (limit := path.read_text().strip()) != "max":
                    yield int(limit)


def require_memory(size: int, source: object) -> None:
    """Refuse data that would not fit beside the copies that training makes."""
    used = psutil.Process().memory_info().rss
    available = min([psutil.virtual_memory().available, *(max(x - used, 0) for x in _limits())])
    if 3 * size > available:
        raise ValueError(
            f"{source} holds {size / 1e9:.1f} GB, and training keeps up to three copies in memory, "
            f"but {available / 1e9:.1f} GB is free. Save fewer or smaller images."
        )
