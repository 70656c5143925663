"""One Jupyter kernel process."""

import contextlib
import os
import queue
import tempfile
from collections.abc import AsyncIterator
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from .events import Event, event_of
from .languages import Language

START_WAIT_SECONDS = 120
LIVENESS_SECONDS = 1


class KernelDiedError(Exception):
    pass


class Kernel:
    def __init__(self, language: Language, cwd: str) -> None:
        self._language, self._cwd = language, cwd
        self._folder = tempfile.TemporaryDirectory(prefix="kernel-")
        self._manager = AsyncKernelManager(
            transport=language.transport,
            ip=f"{self._folder.name}/socket" if language.transport == "ipc" else "127.0.0.1",
            connection_file=f"{self._folder.name}/connection.json",
        )
        self._manager._kernel_spec = KernelSpec(argv=language.argv)
        self._client: Any = None

    async def start(self) -> None:
        variables = os.environ | self._language.variables
        await self._manager.start_kernel(cwd=self._cwd, env=variables)
        self._client = self._manager.client()
        # The process is watched directly, and a heartbeat would keep an idle sandbox busy.
        self._client.start_channels(hb=False, stdin=False)
        try:
            await self._client.wait_for_ready(timeout=START_WAIT_SECONDS)
        except RuntimeError as cause:
            raise KernelDiedError(f"the kernel did not start: {cause}") from cause
        await self.run_quietly(self._language.prelude)

    async def stop(self) -> None:
        if self._client:
            self._client.stop_channels()
        if self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)
        self._folder.cleanup()

    async def is_alive(self) -> bool:
        return bool(await self._manager.is_alive())

    async def interrupt(self) -> None:
        await self._manager.interrupt_kernel()

    async def run_quietly(self, code: str) -> None:
        """Leaves no trace in the count of executions."""
        if code:
            async for _ in self.run(code, silent=True):
                pass

    async def run(self, code: str, *, silent: bool = False) -> AsyncIterator[Event]:
        request = last = self._request(code, silent=silent)
        while True:
            message = await self._next_message()
            parent = message["parent_header"].get("msg_id")
            kind, content = message["msg_type"], message["content"]
            if parent == request and (event := event_of(kind, content)):
                yield event
            if parent == last and kind == "status" and content["execution_state"] == "idle":
                if last != request or not self._language.publishes_late:
                    break
                last = self._request(";", silent=True)
        # Replies say nothing new, and would pile up.
        while await self._client.shell_channel.msg_ready():
            await self._client.get_shell_msg()

    def _request(self, code: str, *, silent: bool) -> object:
        return self._client.execute(
            code, silent=silent, store_history=not silent, allow_stdin=False, stop_on_error=False
        )

    async def _next_message(self) -> dict[str, Any]:
        while True:
            with contextlib.suppress(queue.Empty):
                message: dict[str, Any] = await self._client.get_iopub_msg(timeout=LIVENESS_SECONDS)
                return message
            if not await self.is_alive():
                raise KernelDiedError("the kernel ended, and its variables are lost")
