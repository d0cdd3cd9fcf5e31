"""The simulated agent of run-4-killed. That run holds a fingerprint of this code, so do not change it."""

TASKS = {
    "train": [f"Open door {number}." for number in range(6)],
    "validation": ["Open door 6.", "Open door 7."],
    "test": ["Open door 8.", "Open door 9."],
}
CALLS = []


def run(task, hint, seed):
    CALLS.append((task.goal, hint, seed))
    messages = [{"role": "user", "content": task.goal}, {"role": "assistant", "content": "knock"}]
    return {"score": float((seed + len(hint or "")) % 3 > 0), "messages": messages}
