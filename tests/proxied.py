"""A real mempi server on a thread, in front of a scripted upstream, and the replies of the three APIs."""

import json
import socket
from contextlib import ExitStack, closing, contextmanager
from threading import Thread
from types import SimpleNamespace

from conftest import need_module
from endpoints import FakeEndpoint
from helpers import shake, tiny_guide

from mempi.guide.prompt import PromptFormat
from mempi_configs.schema import ProxyConfig


def watched_guide():
    """A guide that always speaks, with the default prompt. `seen` has its inputs, and `prompts` their token ids."""
    guide = shake(tiny_guide(template=PromptFormat.template, max_prompt_tokens=2048), 0.2)
    guide.threshold = 0
    guide.seen, guide.prompts, encode_all = [], [], guide.encode_all

    def watched(inputs):
        guide.seen += inputs
        guide.prompts += (prompts := encode_all(inputs))
        return prompts

    guide.encode_all = watched
    return guide


@contextmanager
def proxied(key="", upstream_key="", pattern=None, store=None, holdout=0.0, mcp=False, guide=None, **options):
    """`options` are those of `proxy.*`."""
    need_module("fastapi")
    import httpx
    import uvicorn

    from mempi.feedback.store import FeedbackStore
    from mempi.serving.app import make_app
    from mempi.serving.desk import Desk
    from mempi.serving.exploration import Arms
    from mempi.serving.proxy import Proxy
    from mempi.serving.recorder import Recorder

    with ExitStack() as stack:
        upstream = stack.enter_context(FakeEndpoint())
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        recorder = store and stack.enter_context(closing(Recorder(FeedbackStore(store, True), Arms(holdout), 3600)))
        guide = guide or watched_guide()
        settings = ProxyConfig(**{"guide_timeout": 60, **options})
        proxy = Proxy(
            upstream.url, upstream_key, not key, pattern, settings.chosen_template, settings.guide_timeout, 60
        )
        app = make_app(Desk(guide, recorder=recorder), key, 2**16, 256, proxy, mcp=mcp)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=f"{url}/v1", timeout=60) as http:
                yield SimpleNamespace(url=url, http=http, upstream=upstream, guide=guide)
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


def whole(body, **headers):
    return 200, json.dumps(body), headers


def streamed(*events):
    lines = (f"event: {each.get('type')}\n" * ("type" in each) + f"data: {json.dumps(each)}\n\n" for each in events)
    return 200, "".join(lines), {"Content-Type": "text/event-stream"}


def response(id, text=None):
    """A reply of the Responses API: `text`, or else a call of the tool `look`. Its own id comes last."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    said = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "look", "arguments": "{}"}
    fixed = {"object": "response", "created_at": 1, "model": "m", "status": "completed"}
    return {"output": [said if text else call], **fixed, "id": id}


def response_events(id, text=None):
    last = response(id, text)
    created = {"type": "response.created", "sequence_number": 0, "response": {**last, "output": []}}
    return streamed(created, {"type": "response.completed", "sequence_number": 1, "response": last})


def message(*content):
    """A reply of Anthropic's Messages API."""
    usage = {"input_tokens": 1, "output_tokens": 1}
    return {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": content, "usage": usage}


def message_events(text):
    return streamed(
        {"type": "message_start", "message": message()},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_stop"},
    )
