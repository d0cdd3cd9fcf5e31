"""What `mempi-serve` does."""

import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mempi.errors import require, require_extra
from mempi.feedback.store import FeedbackStore
from mempi.feedback.versions import Versions, version_of
from mempi.guide.guide import Guide
from mempi.serving.desk import Desk
from mempi.serving.exploration import Arms
from mempi.serving.following import follow_versions
from mempi.serving.listener import listen
from mempi.serving.recorder import Recorder
from mempi_configs.devices import DeviceChoice, log_devices, require_usable_gpus
from mempi_configs.schema import ServeConfig
from mempi_train.rl.checkpoints import guide_in

log = logging.getLogger(__name__)


def serve(config: ServeConfig) -> None:
    """Serves the guide until SIGTERM or Ctrl-C."""
    require_extra("serve", "fastapi", "httpx", "uvicorn")
    if config.mcp:
        require_extra("mcp", "mcp.server.mcpserver")
    import uvicorn

    from mempi.serving.app import LOCAL_NAMES, make_app
    from mempi.serving.proxy import Proxy

    key = os.environ.get(config.api_key_env, "").strip()
    options = config.proxy
    require(
        key or config.host in LOCAL_NAMES,
        f"host={config.host} is open to others, so set a key in ${config.api_key_env}",
    )
    upstream_key = os.environ.get(options.upstream_key_env or "", "").strip()
    require(upstream_key or not options.upstream_key_env, "the variable named by proxy.upstream_key_env is not set")
    if config.device == "auto":
        require_usable_gpus(1, "device=cpu")
    proxy = None
    if options.upstream:
        timeouts = options.guide_timeout, options.upstream_timeout
        proxy = Proxy(options.upstream, upstream_key, not key, options.task_pattern, options.template, *timeouts)
    listener = listen(config.host, config.port)
    log_devices({"guide": DeviceChoice(config.device, config.dtype)})
    with listener, open_desk(config) as (desk, background):
        max_bytes = int(config.max_request_mib * 2**20)
        extras = {"mcp": config.mcp, "page": config.page}
        app = make_app(desk, key, max_bytes, config.max_batch, proxy, config.max_waiting, background, **extras)
        log.info("serving on http://%s:%d", config.host, listener.getsockname()[1])
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=config.shutdown_seconds)
        try:
            uvicorn.Server(settings).run([listener])
        except KeyboardInterrupt:
            log.info("stopped")


@contextmanager
def open_desk(config: ServeConfig) -> Iterator[tuple[Desk, Callable[[], Coroutine[Any, Any, None]] | None]]:
    """The desk with its guide, and with a feedback store the task that takes up new versions."""
    load = partial(Guide.from_pretrained, device=config.device, dtype=config.dtype)
    options = config.feedback
    checkpoint = guide_in(Path(config.checkpoint))
    if not options.store:
        yield Desk(load(checkpoint), config.max_waiting), None
        return
    given = version_of(checkpoint)
    store = FeedbackStore(Path(options.store), create=True, max_bytes=options.max_mib * 2**20)
    with closing(Recorder(store, Arms(options.holdout, options.explore), 3600 * options.max_age_hours)) as recorder:
        versions = Versions(store.folder).start_from(checkpoint)
        version = versions.current
        origin = "" if version == given else f", an update of {config.checkpoint}"
        log.info("recording in %s, with version %s%s", store.folder, version, origin)
        with versions.being_served():
            desk = Desk(load(versions.folder(version)), config.max_waiting, recorder, version)
            yield desk, partial(follow_versions, desk, versions, load)
