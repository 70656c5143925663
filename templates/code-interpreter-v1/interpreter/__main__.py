import asyncio
import os

from .contexts import Contexts
from .server import application

PORT = 49999
MAX_BODY_BYTES = 32 << 20


async def main() -> None:
    # Kernels would inherit it, and users' commands after them.
    os.environ.pop("PYTHONPATH", None)
    contexts = Contexts()
    await contexts.default("python").warm_up()
    application(contexts).listen(PORT, max_body_size=MAX_BODY_BYTES)
    await asyncio.Event().wait()


asyncio.run(main())
