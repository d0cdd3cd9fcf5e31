"""A suite whose environments misbehave as their task says, after starting a daemon."""

import os
import signal
import subprocess
import time
from pathlib import Path

from mempi_envs.base import Scene, SplitSuite, TextEnv


class Unruly(SplitSuite):
    name = "unruly"
    deterministic = False

    def __init__(self):
        super().__init__({"train": ["fine", "dies", "dies once", "raises"], "validation": [], "test": ["hangs"]})

    def make_env(self):
        return UnrulyEnv(self.task_ids("all"), max_steps=1)


class UnrulyEnv(TextEnv):
    def begin(self, task_id):
        self.task = task_id
        print("noise on standard output")
        return task_id, Scene(str(os.getpid()))

    def perform(self, action):
        if self.task != "fine" and not Path("died").exists():
            Path(f"daemon-{subprocess.Popen(['sleep', '600'], start_new_session=True).pid}").touch()
            if self.task == "dies once":
                Path("died").touch()
            if self.task.startswith("dies"):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600 * (self.task == "hangs"))
            raise OSError("gone")
        return Scene("", reward=1, won=True)
