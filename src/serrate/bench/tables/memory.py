"""The peak memory of building, training and loading tables, beside what they must hold."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from serrate.bench.process import memory_held
from serrate.bench.report import OURS, Report
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, peer_tables, serrate_tables
from serrate.checkpoint.state import load_state, save_state
from serrate.kernels.memory import drop_free_blocks, trim_heap
from serrate.testing import Workload

WORKLOAD = Workload(4, 1_000_000, 64, 2048, 10, alpha=1.05)


def measure_memory(
    report: Report, workload: Workload, peers: Sequence[str], optimizer: str, device: torch.device
) -> None:
    if device.type == "cpu" and sys.platform != "linux":
        report.note("Peak memory is read from /proc, so it is measured on Linux only.")
        return
    traffic = Traffic.generate(workload, 4, device)
    # Run first, so that imports and compiled code are not charged to the tables.
    small = Traffic.generate(replace(workload, rows=16), 1, device)
    weights = sum(4 * c.num_embeddings * c.embedding_dim for c in traffic.configs)
    rows = sum(config.num_embeddings for config in traffic.configs)
    needed = weights + {"SGD": 0, "Adagrad": weights, "RowWiseAdagrad": 4 * rows}[optimizer]
    report.note(f"The weights and {optimizer}'s state are {needed / 1e6:,.0f} MB.")

    def build(name: str, traffic: Traffic) -> Contender:
        if name == OURS:
            # The default initialisation is part of what is measured.
            configs = [replace(config, init_fn=None) for config in traffic.configs]
            return serrate_tables(replace(traffic, configs=configs), optimizer)
        shapes = [(config.num_embeddings, config.embedding_dim) for config in traffic.configs]
        return peer_tables(name, traffic, [torch.zeros(()).expand(s) for s in shapes], optimizer)

    def measure(name: str) -> dict[str, int]:
        _train(build(name, small), small)
        peak = watch_memory(device)
        contender = build(name, traffic)
        peaks = {"building": peak()}
        _train(contender, traffic)
        peaks["training"] = peak()
        if contender.module and contender.optimizer:
            with TemporaryDirectory(prefix="serrate-") as folder:
                save_state(folder, contender.module, contender.optimizer)
                load_state(folder, contender.module, contender.optimizer)
            peaks["saving and loading"] = peak()
        return peaks

    for name in (OURS, *peers):
        with report.unless_unable(name):
            peaks = measure(name)
            figures = {f"peak MB, {stage}": size / 1e6 for stage, size in peaks.items()}
            figures["% of weights and state"] = 100 * max(peaks.values()) / needed
            report.add(traffic.name, name, None, figures)


def watch_memory(device: torch.device) -> Callable[[], int]:
    """A function that gives the most bytes held since this call, above what was held at it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated
    # Freed memory that is still resident would serve new blocks unseen.
    drop_free_blocks()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    resident = memory_held("VmHWM")
    return lambda: memory_held("VmHWM") - resident


def _train(contender: Contender, traffic: Traffic) -> None:
    with torch.sparse.check_sparse_tensor_invariants(False):
        for request in range(len(traffic.requests)):
            contender.step(request, traffic.gradient())
