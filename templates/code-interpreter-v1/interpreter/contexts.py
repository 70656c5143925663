"""Contexts: each keeps one kernel's state, and runs one cell at a time."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path

from .events import Event, error
from .kernel import Kernel, KernelDiedError
from .languages import LANGUAGES, Changes, Language, RefusalError

MAX_CONTEXTS = 64
# A cell that ignores an interrupt for this long loses its kernel.
INTERRUPT_WAIT_SECONDS = 10
# The guest agent writes it anew whenever a snapshot becomes a sandbox.
SANDBOX_VARIABLES = Path("/run/berth/environment")

Emit = Callable[[Event], Awaitable[None]]


def sandbox_variables() -> dict[str, str]:
    pairs = (entry.partition("=") for entry in SANDBOX_VARIABLES.read_text().split("\0"))
    return {name: value for name, _, value in pairs if name}


class Context:
    def __init__(self, language: Language, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._turn = asyncio.Lock()
        self._kernel: Kernel | None = None
        self._variables: dict[str, str] = {}
        self._sandbox: str | None = None
        self._removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    async def start(self) -> None:
        async with self._turn:
            await self._live_kernel()

    async def warm_up(self) -> None:
        async with self._turn:
            await (await self._live_kernel()).run_quietly(self.language.warm_up)

    async def stop(self) -> None:
        """A cell that is running fails, and the next one gets a new kernel."""
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel.stop()

    async def remove(self) -> None:
        self._removed = True
        await self.stop()

    async def execute(
        self, code: str, variables: dict[str, str], emit: Emit, abandoned: asyncio.Event
    ) -> None:
        async with self._turn:
            if abandoned.is_set():
                return
            try:
                kernel = await self._live_kernel()
                await self._prepare(kernel, variables)
                watch = asyncio.create_task(self._interrupt_when(abandoned, kernel))
                try:
                    async for event in kernel.run(code):
                        await emit(event)
                finally:
                    watch.cancel()
            except KernelDiedError as death:
                await emit(error("KernelDied", str(death)))

    async def _live_kernel(self) -> Kernel:
        if self._removed:
            raise KernelDiedError("the context was removed")
        if self._kernel and await self._kernel.is_alive():
            return self._kernel
        await self.stop()
        kernel = self._kernel = Kernel(self.language, self.cwd)
        self._variables = dict(os.environ)
        await kernel.start()
        return kernel

    async def _prepare(self, kernel: Kernel, for_this_cell: dict[str, str]) -> None:
        """Sends only what has changed, so that what a cell set itself stays."""
        sandbox = sandbox_variables()
        wanted = {**os.environ, **sandbox, **for_this_cell}
        changes: Changes = {
            name: wanted.get(name)
            for name in wanted.keys() | self._variables.keys()
            if wanted.get(name) != self._variables.get(name)
        }
        code = [self.language.set_variables(changes)]
        if self._sandbox != sandbox.get("E2B_SANDBOX_ID"):
            code.append(self.language.reseed)
        await kernel.run_quietly("\n".join(code).strip())
        self._variables, self._sandbox = wanted, sandbox.get("E2B_SANDBOX_ID")

    async def _interrupt_when(self, abandoned: asyncio.Event, kernel: Kernel) -> None:
        await abandoned.wait()
        await kernel.interrupt()
        await asyncio.sleep(INTERRUPT_WAIT_SECONDS)
        await asyncio.shield(self.stop())


class Contexts:
    def __init__(self) -> None:
        self._all: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        # Clients expect these two to be listed. A kernel starts only when it is needed.
        for name in ("python", "javascript"):
            self.default(name)

    def describe(self) -> list[dict[str, str]]:
        return [context.describe() for context in self._all.values()]

    def default(self, language: str) -> Context:
        context = self._defaults.get(language)
        if context is None or context.id not in self._all:
            context = self._defaults[language] = self.add(LANGUAGES[language], None)
        return context

    def add(self, language: Language, cwd: str | None) -> Context:
        folder = Path.home() / (cwd or "")
        if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
            raise RefusalError(400, f"{cwd!r} is not a folder that this user can enter")
        if len(self._all) >= MAX_CONTEXTS:
            raise RefusalError(429, f"there are {MAX_CONTEXTS} contexts; remove one")
        context = Context(language, str(folder))
        self._all[context.id] = context
        return context

    def find(self, context_id: str) -> Context:
        if context := self._all.get(context_id):
            return context
        raise RefusalError(404, f"context {context_id!r} was not found")

    async def remove(self, context_id: str) -> None:
        await self._all.pop(self.find(context_id).id).remove()
