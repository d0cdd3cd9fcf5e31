"""What `mempi-serve` does."""

import logging
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require, require_extra
from mempi.feedback.store import FeedbackStore
from mempi.feedback.versions import NAME_LENGTH, Versions, version_of
from mempi.guide.guide import Guide
from mempi.guide.storage import SETTINGS
from mempi.memory.baseline_base import STATE
from mempi.models.loading import load_tokenizer
from mempi.serving.desk import Desk
from mempi.serving.exploration import Arms
from mempi.serving.following import follow_versions
from mempi.serving.listener import listen
from mempi.serving.recorder import Recorder
from mempi.serving.served_memory import ServedMemory
from mempi.utils.files import checksum
from mempi.utils.seeding import digest
from mempi_configs.devices import DeviceChoice, log_devices, require_usable_gpus
from mempi_configs.schema import RecordingConfig, ServeConfig
from mempi_eval.fitted_memory import is_saved_memory, open_fitted_memory
from mempi_train.guide_source import check_threshold, task_pattern_of
from mempi_train.rl.checkpoints import guide_in

log = logging.getLogger(__name__)

Background = Callable[[], Coroutine[Any, Any, None]]


def serve(config: ServeConfig) -> None:
    """Serves the guide until SIGTERM or Ctrl-C."""
    require_extra("serve", "fastapi", "httpx", "prometheus_client", "uvicorn")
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
        pattern = _task_pattern(config)
        proxy = Proxy(options.upstream, upstream_key, not key, pattern, options.chosen_template, *timeouts)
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


def open_desk(config: ServeConfig) -> AbstractContextManager[tuple[Desk, Background | None]]:
    """The desk with its guide or memory, and for a guide with a feedback store the task that takes up new versions."""
    return _memory_desk(config) if _serves_memory(config) else _guide_desk(config)


def _serves_memory(config: ServeConfig) -> bool:
    """A guide or a run that merely lies in a folder named `memories` is no memory."""
    folder = Path(config.checkpoint)
    return is_saved_memory(folder) and ((folder / STATE).exists() or not (guide_in(folder) / SETTINGS).exists())


def _task_pattern(config: ServeConfig) -> str | None:
    """`proxy.task_pattern`, where an empty one means none; or else the one with which the training read its logs."""
    if config.proxy.task_pattern is not None:
        return config.proxy.task_pattern
    checkpoint = Path(config.checkpoint)
    pattern = task_pattern_of(checkpoint if _serves_memory(config) else guide_in(checkpoint))
    if pattern:
        log.info("the proxy finds tasks with the pattern of the training logs: %s", pattern)
    return pattern


@contextmanager
def _guide_desk(config: ServeConfig) -> Iterator[tuple[Desk, Background | None]]:
    load = partial(Guide.from_pretrained, device=config.device, dtype=config.dtype)

    def first_desk(folder: Path, recorder: Recorder | None = None, version: str = "") -> Desk:
        guide = load(folder)
        check_threshold(guide, config.threshold)
        return Desk(guide, config.max_waiting, recorder, version, config.threshold)

    checkpoint = guide_in(Path(config.checkpoint))
    if not config.feedback.store:
        yield first_desk(checkpoint), None
        return
    given = version_of(checkpoint)
    with _recording(config.feedback, config.feedback.explore) as recorder:
        versions = Versions(recorder.store.folder).start_from(checkpoint)
        version = versions.current
        origin = "" if version == given else f", an update of {config.checkpoint}"
        log.info("recording in %s, with version %s%s", recorder.store.folder, version, origin)
        with versions.being_served():
            desk = first_desk(versions.folder(version), recorder, version)
            yield desk, partial(follow_versions, desk, versions, load)


@contextmanager
def _memory_desk(config: ServeConfig) -> Iterator[tuple[Desk, None]]:
    """A memory has no versions, and no sampled hints to explore with."""
    require(config.threshold is None, "threshold is a guide's, and checkpoint names another kind of memory")
    folder = Path(config.checkpoint).resolve()
    memory, run_config = open_fitted_memory(folder, config.device, config.dtype)
    served = ServedMemory(memory, _counting_tokenizer(run_config["tokenizer"]))
    if not config.feedback.store:
        yield Desk(served, config.max_waiting), None
        return
    files = [path for path in [folder, *sorted(folder.rglob("*"))] if path.is_file()]
    version = f"{folder.name}-{digest(list(map(checksum, files)))[:NAME_LENGTH]}"
    with _recording(config.feedback, explore=0.0) as recorder:
        log.info("recording in %s, with version %s", recorder.store.folder, version)
        yield Desk(served, config.max_waiting, recorder, version), None


def _recording(options: RecordingConfig, explore: float) -> AbstractContextManager[Recorder]:
    store = FeedbackStore(Path(options.store or ""), create=True, max_bytes=options.max_mib * 2**20)
    return closing(Recorder(store, Arms(options.holdout, explore), 3600 * options.max_age_hours))


def _counting_tokenizer(name: str) -> Any:
    """The tokenizer that counted hints in the run's table. A memory can be served without it."""
    try:
        return load_tokenizer(name)
    except MempiError as error:
        log.warning("/metrics will not count the hints' tokens: %s", error)
        return None
