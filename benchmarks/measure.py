"""Timing, peak memory and tables, shared by the benchmarks."""

import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import jax


def seconds(function, *args):
    """The time of one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def side_by_side(calls, budget=0.3, rounds=3):
    """The median time of each call. They take turns, so that a slow spell hits all alike."""
    samples = {name: [] for name in calls}
    for call in calls.values():
        seconds(call)
    for _ in range(rounds):
        for name, call in calls.items():
            end = time.perf_counter() + budget / rounds
            samples[name].append(seconds(call))
            while time.perf_counter() < end:
                samples[name].append(seconds(call))
    return {name: statistics.median(times) for name, times in samples.items()}


@contextmanager
def new_process():
    """A way to call functions in one process, where nothing is compiled or allocated yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def in_new_process(function, *args):
    with new_process() as call:
        return call(function, *args)


def peak_gigabytes():
    """The most memory that this process has held: on its accelerator, if it has one."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)


def _device():
    return jax.devices()[0].device_kind


def print_machine(*packages):
    """Name what the figures were measured on, without taking an accelerator's memory."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    cores = f"{os.process_cpu_count()} {platform.machine()} cores"
    print(f"{in_new_process(_device)}, {cores}; {versions}")


def table(title, *columns):
    """Print the head of a Markdown table, and return the function that prints a row."""

    def row(*cells):
        print("|", " | ".join(map(_text, cells)), "|", flush=True)

    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
    return row


def _text(cell):
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
