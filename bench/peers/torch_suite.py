"""Runs PyTorch's own distributed tests, which ship in its wheel, on a backend.

    python torch_suite.py gloo|tensorduct [TEST ...]

Needs PyTorch 2.16, expecttest, and for tensorduct a key in TENSORDUCT_KEY_FILE.
With 4 ranks and no GPU, gloo passes 93 and skips the rest. Tests that
PyTorch opens only to the name "gloo" are opened to the backend, and no real gloo group is made.
"""

import collections
import importlib
import multiprocessing
import os
import re
import sys
import unittest
from typing import Any

backend, *chosen = sys.argv[1:]
# PyTorch's test decorators read these when they are imported.
os.environ.update(BACKEND="gloo", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.setdefault("WORLD_SIZE", "4")

import torch._dynamo  # noqa: F401  (imported once here, and not by every rank)
import torch.distributed as dist
from torch.testing._internal import common_distributed

common_distributed.TIMEOUT_DEFAULT = 40
common_distributed.TIMEOUT_OVERRIDE.clear()

from torch.testing._internal.distributed import distributed_test

if backend != "gloo":
    importlib.import_module(f"{backend}.torch")
    real_init = dist.init_process_group
    real_group = dist.distributed_c10d._new_process_group_helper

    def init(*args: Any, **options: Any) -> Any:
        options.pop("backend", None)
        return real_init(backend, *args[1:], **options)

    def group(size: int, rank: int, ranks: Any, _: str, *args: Any, **options: Any) -> Any:
        return real_group(size, rank, ranks, backend, *args, **options)

    dist.init_process_group = init
    dist.distributed_c10d._new_process_group_helper = group  # type: ignore[assignment]


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


Suite.setUpClass()
counts: collections.Counter[str] = collections.Counter()
for name in chosen or unittest.defaultTestLoader.getTestCaseNames(Suite):
    result = unittest.TestResult()
    Suite(name).run(result)
    failures = result.errors + result.failures
    counts["failed" if failures else "skipped" if result.skipped else "passed"] += 1
    if failures:
        print(
            "FAILED",
            name,
            *re.findall(r"^[\w.]*(?:Error|Exception)\b.*", failures[0][1], re.MULTILINE)[:1],
            flush=True,
        )
print(
    f"passed {counts['passed']} failed {counts['failed']} skipped {counts['skipped']}", flush=True
)
os._exit(0)
