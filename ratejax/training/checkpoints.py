"""Training states as named NumPy arrays, and their Orbax checkpoints."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from ratejax.models.variables import leaf_name, named_leaves
from ratejax.runs.formats import CHECKPOINTS, Arrays, sealed, upgrade_checkpoint


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_arrays(tree: Any) -> Arrays:
    """A copy of each leaf under its path, so that a checkpoint depends on no Python class."""
    leaves = named_leaves(tree).items()
    return {name: np.array(jax.random.key_data(x) if _is_key(x) else x) for name, x in leaves}


def from_arrays(template: Any, arrays: dict[str, Any]) -> Any:
    """A tree like `template`, with the leaves that `arrays` has under its paths."""

    def leaf(path: tuple, like: Any) -> Any:
        if _is_key(like):
            return jax.random.wrap_key_data(arrays[leaf_name(path)], impl=jax.random.key_impl(like))
        return arrays[leaf_name(path)]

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


def save(run: Path, epoch: int, arrays: Arrays) -> None:
    """Write a checkpoint in a run's folder, and only then delete the one before it."""
    (run / CHECKPOINTS).mkdir(exist_ok=True)
    with _manager(run / CHECKPOINTS, max_to_keep=1, cleanup_tmp_directories=True) as manager:
        manager.save(epoch, args=ocp.args.StandardSave(sealed(arrays)))  # pyright: ignore


def restore(run: Path) -> tuple[int, Arrays | None]:
    """The epoch and arrays of the last whole checkpoint in a run's folder, or 0 and None."""
    if not (folder := run / CHECKPOINTS).exists():
        return 0, None
    with _manager(folder) as manager:
        if (epoch := manager.latest_step()) is None:
            return 0, None
        try:
            stored: Any = manager.restore(epoch, args=ocp.args.StandardRestore())  # pyright: ignore
            return epoch, upgrade_checkpoint(stored)
        # TensorStore reports damage as a bare Exception.
        except Exception as error:
            raise ValueError(
                f"The checkpoint {folder / str(epoch)} is damaged. Restore it from a copy, or "
                "train in a new folder."
            ) from error
