"""Times the reading of a large log: python eval/benchmarks/log_reading.py [megabytes]

The log is made up, with about the shape of tau-bench's: a long system prompt, calls with JSON results, and a reward.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from mempi.formats.logs.logs import read_logs

CALLS_PER_EPISODE = 8
WORDS = [f"word{number}" for number in range(2000)]


def record(number: int, rng: random.Random) -> dict[str, object]:
    """One episode, of about 9 kB."""

    def text(length: int) -> str:
        return " ".join(rng.choices(WORDS, k=length))

    messages: list[dict[str, object]] = [
        {"role": "system", "content": " ".join(WORDS[:250])},
        {"role": "user", "content": text(20)},
    ]
    for step in range(CALLS_PER_EPISODE):
        function = {"name": f"tool_{rng.randrange(12)}", "arguments": json.dumps({"query": text(4)})}
        result = json.dumps({"type": "booking", "status": "open", "notes": text(25)})
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{step}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{step}", "name": function["name"], "content": result},
            {"role": "assistant", "content": text(20)},
            {"role": "user", "content": text(10)},
        ]
    return {"task_id": number // 4, "reward": rng.randrange(2), "messages": messages}


def main(megabytes: float) -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        count = 0
        with path.open("w") as file:
            while file.tell() < megabytes * 1e6:
                file.write(json.dumps(record(count, rng)) + "\n")
                count += 1
        began = time.process_time()
        experience = read_logs(path)
        seconds = time.process_time() - began
    assert len(experience.episodes) == count
    print(f"{megabytes:g} MB in {seconds:.1f} CPU seconds; {experience.summary()}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 100)
