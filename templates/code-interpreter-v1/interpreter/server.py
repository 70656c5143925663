"""The HTTP routes. Berth's proxy has checked the caller's token."""

import asyncio
import contextlib
import json
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from .contexts import Contexts
from .events import Event
from .kernel import KernelDiedError
from .languages import RefusalError, language_named

KEEPALIVE_SECONDS = 5


class Route(RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def field(self, name: str, kind: type) -> Any:  # noqa: ANN401
        """Gives None for one that is absent or null."""
        try:
            value = json.loads(self.request.body or b"{}").get(name)
        except (ValueError, AttributeError):
            raise RefusalError(400, "the body must be a JSON object") from None
        if not isinstance(value, kind | None):
            raise RefusalError(400, f"{name} has the wrong type")
        return value

    def answer(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def write_error(self, status_code: int, **details: Any) -> None:  # noqa: ANN401
        _, cause, _ = details.get("exc_info", (None, None, None))
        if isinstance(cause, RefusalError):
            self.set_status(cause.status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(str(cause or status_code))

    def log_exception(self, kind: Any, cause: Any, traceback: Any) -> None:  # noqa: ANN401
        if not isinstance(cause, RefusalError):
            super().log_exception(kind, cause, traceback)


class Health(Route):
    def get(self) -> None:
        self.answer("OK")


class Execute(Route):
    def prepare(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    async def post(self) -> None:
        code, variables = self.field("code", str), self.field("env_vars", dict) or {}
        context_id, language = self.field("context_id", str), self.field("language", str)
        if code is None:
            raise RefusalError(400, "code is missing")
        if context_id and language:
            raise RefusalError(400, "give a context or a language, not both")
        for name, value in variables.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise RefusalError(400, f"{name!r} cannot be a variable with that value")
        if context_id:
            context = self.contexts.find(context_id)
        else:
            context = self.contexts.default(language_named(language or "python").name)

        self.set_header("Content-Type", "application/x-ndjson")
        keepalive = asyncio.create_task(self.keep_alive())
        try:
            await context.execute(code, variables, self.emit, self.abandoned)
        finally:
            keepalive.cancel()
        await self.emit({"type": "end_of_execution"})

    async def keep_alive(self) -> None:
        while not self.abandoned.is_set():
            await asyncio.sleep(KEEPALIVE_SECONDS)
            await self.emit({"type": "keepalive"})

    async def emit(self, event: Event) -> None:
        if self.abandoned.is_set():
            return
        self.write(json.dumps(event) + "\n")
        with contextlib.suppress(StreamClosedError):
            await self.flush()


class AllContexts(Route):
    def get(self) -> None:
        self.answer(self.contexts.describe())

    async def post(self) -> None:
        language = language_named(self.field("language", str) or "python")
        context = self.contexts.add(language, self.field("cwd", str))
        try:
            await context.start()
        except KernelDiedError:
            await self.contexts.remove(context.id)
            raise
        self.answer(context.describe())


class OneContext(Route):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(context_id)


class Restart(Route):
    async def post(self, context_id: str) -> None:
        context = self.contexts.find(context_id)
        await context.stop()
        await context.start()


def application(contexts: Contexts) -> Application:
    routes = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    return Application([(path, route, {"contexts": contexts}) for path, route in routes.items()])
