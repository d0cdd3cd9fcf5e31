"""Has a running server take up the version that its feedback store names."""

import asyncio
import gc
import logging
from collections.abc import Callable
from pathlib import Path

from mempi.errors import first_line
from mempi.feedback.versions import Versions
from mempi.guide.guide import Guide
from mempi.serving.desk import Desk

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0


async def follow_versions(desk: Desk, versions: Versions, load: Callable[[Path], Guide]) -> None:
    """Runs until it is cancelled. The old guide serves while the new one loads, and goes on if that fails."""
    tried = desk.version
    complaint = None
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        try:
            if (wanted := versions.current) != tried:
                tried = wanted
                gc.collect()  # the guide before the last one may still hold its GPU memory
                desk.use(await asyncio.to_thread(load, versions.folder(wanted)), wanted)
                log.info("serving version %s", wanted)
        except Exception as error:
            if complaint != (complaint := first_line(error)):
                log.warning("version %s is still served: %s", desk.version, complaint)
