"""An operation in flight, as torch.distributed knows it."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Operation, Outcome, TimedOut
from ._streams import in_stream_order


class Work(dist.Work):
    """Fills its outputs once the operation is done, whether or not anybody waits for that."""

    def __init__(
        self,
        name: str,
        operation: Operation,
        outputs: list[torch.Tensor],
        finish: Callable[[Outcome], None] | None,
    ) -> None:
        super().__init__()
        self._name = name
        self._operation = operation
        self._outputs = outputs
        # None once it has run.
        self._finish = finish and in_stream_order(outputs, finish)
        self._finish_error: Exception | None = None
        self._lock = threading.Lock()
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        if finish is not None:
            operation.add_done_callback(self.settle)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits until the outputs are written. PyTorch passes a `timeout` of 0 for none."""
        try:
            outcome = self._operation.wait(timeout.total_seconds() if timeout else None)
        except TimedOut as error:
            error.args = (f"{self._name} has passed its timeout and failed: {error}",)
            raise
        with self._lock:
            if self._finish is not None:
                try:
                    self._finish(outcome)
                except Exception as error:  # noqa: BLE001  (every `wait` raises it)
                    self._finish_error = error
                self._finish = None
        if self._finish_error is not None:
            raise self._finish_error
        return True

    def settle(self) -> Exception | None:
        """Waits, and returns the error in place of raising it."""
        try:
            self.wait()
        except Exception as error:  # noqa: BLE001
            return error
        return None

    def is_completed(self) -> bool:
        """Whether the outputs are written, or it has failed."""
        if not self._operation.done():
            return False
        self.settle()
        return True

    def exception(self) -> Exception | None:
        """Why it has failed, if it has."""
        return self.settle() if self._operation.done() else None

    def is_success(self) -> bool:
        """False once it has failed."""
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        """The outputs."""
        return self._outputs

    def source_rank(self) -> int:
        """The rank that a receive has got its message from."""
        return self._operation.wait().contributors[0]

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        """A future of the outputs. Its callbacks get a thread on which they may block."""
        if self._future is None:
            # With its GPUs, it makes a consumer's stream wait for the kernels of its callbacks.
            gpus: list[Any] = list({output.device for output in self._outputs if output.is_cuda})
            inner: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future(devices=gpus)
            # To C++, `set_exception` looks like a value. Only `then` makes a real error of it.
            self._future = inner.then(lambda done: done.wait())
            self._operation.add_done_callback(lambda: self._resolve(inner))
        assert self._future is not None
        return self._future

    def _resolve(self, future: "torch.futures.Future[list[torch.Tensor]]") -> None:
        error = self.settle()
        if error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(error)  # type: ignore[arg-type]
