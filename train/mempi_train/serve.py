"""What `mempi-serve` does."""

import logging
import os
import socket

from mempi.errors import MempiError, require, require_extra
from mempi.guide.guide import Guide
from mempi_configs.schema import ServeConfig

log = logging.getLogger(__name__)


def serve(config: ServeConfig) -> None:
    """Serves the guide until SIGTERM or Ctrl-C."""
    require_extra("serve", "fastapi", "httpx", "uvicorn")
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
    proxy = None
    if options.upstream:
        timeouts = options.guide_timeout, options.upstream_timeout
        proxy = Proxy(options.upstream, upstream_key, not key, options.task_pattern, options.template, *timeouts)
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise MempiError(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from error
    with listener:
        guide = Guide.from_pretrained(config.checkpoint, config.device, config.dtype)
        app = make_app(guide, key, int(config.max_request_mib * 2**20), config.max_batch, proxy, config.max_waiting)
        log.info("serving on http://%s:%d", config.host, listener.getsockname()[1])
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=config.shutdown_seconds)
        try:
            uvicorn.Server(settings).run([listener])
        except KeyboardInterrupt:
            log.info("stopped")
