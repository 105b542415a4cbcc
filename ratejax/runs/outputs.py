"""A command's tables and figures, which replace only what that command wrote itself."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ratejax.runs.files import local_path, make_folder, read_json, replacing, write_json

FORMAT = 1


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Outputs:
    """The files of one command in a folder, which other commands and the user may share.

    A hidden record holds the hash of each file that the command wrote. A file with another hash,
    or a link, is the user's. Making an `Outputs` checks the folder and the `names`, so make it
    before any slow work.
    """

    def __init__(self, folder: str | Path, command: str, names: Iterable[str] = ()) -> None:
        self.folder = local_path(folder)
        self._record = self.folder / f".ratejax-{command}.json"
        self._require_ours(names, self._recorded())
        make_folder(self.folder)

    def _recorded(self) -> dict[str, list[str]]:
        """The hashes that each of our files may have."""
        if not self._record.exists():
            return {}
        try:
            record = read_json(self._record)
            if record["format"] == FORMAT:
                return {name: list(hashes) for name, hashes in record["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{self._record} is damaged. Delete it, or choose another `out`."
            ) from error
        raise ValueError(f"{self._record} is of a newer release. Upgrade ratejax.")

    def _is_ours(self, name: str, hashes: Mapping[str, list[str]]) -> bool:
        path = self.folder / name
        plain = name in hashes and path.is_file() and not path.is_symlink()
        return plain and _digest(path.read_bytes()) in hashes[name]

    def _require_ours(self, names: Iterable[str], hashes: Mapping[str, list[str]]) -> None:
        there = (name for name in names if os.path.lexists(self.folder / name))
        if theirs := [name for name in there if not self._is_ours(name, hashes)]:
            raise FileExistsError(
                f"This would replace {', '.join(theirs)} in {self.folder}, which ratejax has no "
                "record of writing, or which changed since; releases up to 0.2.0 kept no record. "
                "Move or delete what is in the way, or choose another `out`."
            )

    def write(self, files: Mapping[str, bytes], *, prune: bool = False) -> None:
        """Write all the files, or none if one of them would replace a user's.

        Args:
            files: The content of each, under its plain name.
            prune: Also delete the command's earlier files that are unchanged and not among these.
        """
        old, new = self._recorded(), {name: [_digest(x)] for name, x in files.items()}
        # Recording both versions first keeps each file ours, wherever a kill falls.
        either = old | {name: [*old.get(name, ()), *hashes] for name, hashes in new.items()}
        self._require_ours(files, either)
        write_json(self._record, {"format": FORMAT, "files": either})
        for name, content in files.items():
            with replacing(self.folder / name) as file:
                file.write(content)
        for name in os.listdir(self.folder) if prune else ():
            if name not in files and self._is_ours(name, old):
                (self.folder / name).unlink()
        write_json(self._record, {"format": FORMAT, "files": new if prune else old | new})
