"""Training states as named NumPy arrays, and their Orbax checkpoints."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

Arrays = dict[str, np.ndarray]


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def to_arrays(tree: Any) -> Arrays:
    """A copy of each leaf under its path, so that a checkpoint depends on no Python class."""
    return {
        _name(path): np.array(jax.random.key_data(x) if _is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each leaf under its path."""
    return {_name(path): x.shape for path, x in jax.tree.leaves_with_path(tree)}


def from_arrays(template: Any, arrays: dict[str, Any]) -> Any:
    """A tree like `template`, with the leaves that `arrays` has under its paths."""

    def leaf(path: tuple, like: Any) -> Any:
        array = arrays[_name(path)]
        return (
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
            if _is_key(like)
            else array
        )

    return jax.tree.map_with_path(leaf, template)


def _manager(folder: Path, **options: Any) -> ocp.CheckpointManager:
    # Every host holds the whole state, so one host alone reads and writes it.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    settings = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone, **options
    )
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return ocp.CheckpointManager(folder.resolve(), options=settings, item_handlers=handler)


def save(folder: Path, epoch: int, arrays: Arrays) -> None:
    """Write a checkpoint, and only then delete the one before it."""
    folder.mkdir(exist_ok=True)
    with _manager(folder, max_to_keep=1, cleanup_tmp_directories=True) as manager:
        manager.save(epoch, args=ocp.args.StandardSave(arrays))  # pyright: ignore


def restore(folder: Path) -> tuple[int, Arrays] | None:
    """The epoch and arrays of the last whole checkpoint, if there is one."""
    if not folder.exists():
        return None
    with _manager(folder) as manager:
        if (epoch := manager.latest_step()) is None:
            return None
        try:
            return epoch, manager.restore(epoch, args=ocp.args.StandardRestore())  # pyright: ignore
        # TensorStore reports damage as a bare Exception.
        except Exception as error:
            raise ValueError(
                f"The checkpoint {folder / str(epoch)} is damaged. Restore it from a copy, or "
                "train in a new folder."
            ) from error
