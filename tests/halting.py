"""The command line in a forked process, which can halt so that a test may strike there."""

import atexit
import os
import pkgutil
import signal

import jax

from ratejax.cli import main
from ratejax.training import trainer


def halt_before(owner, name, count):
    """Stop the process just before a function's call of this number."""
    owner, left = pkgutil.resolve_name(owner), [int(count)]
    original = getattr(owner, name)

    def halting(*args, **kwargs):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        return original(*args, **kwargs)

    setattr(owner, name, halting)


def run(arguments, halt, environment, cache, log):
    for stream, suffix in (1, ".out"), (2, ".err"):
        os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), stream)
    for name in [x for x in os.environ if x.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(environment or {})
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    trainer._WORK_PER_SAVE = -1  # saves after every epoch
    if halt:
        halt_before(*halt.split())
    try:
        main(arguments)
    finally:
        atexit._run_exitfuncs()  # hosts part there, and a forked process would skip it
