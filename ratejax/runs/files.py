"""Folders to write in, and files that appear whole or not at all."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from uuid import uuid4


def local_path(path: str | Path) -> Path:
    """A user's path. An address is refused, as it would become a local folder such as `gs:`."""
    # A Path has already made one slash of the two. One letter would be a Windows drive.
    if re.match(r"[a-zA-Z][\w+.-]+:[/\\]", str(path)):
        raise ValueError(
            f"{path} is an address, and ratejax uses only local files. Give a local path, or the "
            "folder where that storage is mounted."
        )
    return Path(path).expanduser()


def make_folder(path: Path) -> None:
    """Create an output folder, unless it is there."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "a file has that name" if path.is_file() else error.strerror
        raise OSError(f"Cannot make the folder {path}: {cause}. Choose another `out`.") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes its name only once it is whole."""
    partial = path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    """Replace a JSON file."""
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    """The content of a stored JSON file."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy.") from error
