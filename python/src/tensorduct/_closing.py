"""What lets objects stand in a `with` statement."""

from types import TracebackType
from typing import Self


class Closing:
    """It is closed at the end of the block. If an exception ends that, it waits for no peer."""

    def close(self) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._abandon()


class AsyncClosing:
    """The same, for `async with`."""

    async def close(self) -> None:
        raise NotImplementedError

    async def _abandon(self) -> None:
        await self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.close()
        else:
            await self._abandon()
