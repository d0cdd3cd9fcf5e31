"""A suite on replicas whose workers start quickly. An action names the site on which it writes the task's id."""

import os
import re
import signal
from urllib.request import urlopen

from mempi.rollout.suite import SplitSuite


class Notes(SplitSuite):
    name = "notes"
    deterministic = False

    def __init__(self, replicas, reset_command, sites):
        super().__init__({"train": list("01234"), "validation": ["5"], "test": ["6"]})

    @staticmethod
    def wrap_remote(remote, ranks):
        from mempi_envs.web.webarena import Webarena  # Gymnasium is slow to import

        return Webarena.wrap_remote(remote, ranks)

    def make_env(self):
        return NotesEnv()


class NotesEnv:
    def reset(self, *, seed, options):
        self.addresses = options["replica"]["addresses"]
        self.task_id = options.get("task_id", "0")
        self.written = []
        return self.look(), {}

    def step(self, action):
        if action == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if action != "done":
            self.written.append(action)
            urlopen(f"{self.addresses[action]}/write/{self.task_id}").close()
        return self.look(), 0.0, action == "done", False, {"success": action == "done"}

    def leave(self):
        return self.written

    def close(self):
        pass

    def look(self):
        pages = [urlopen(url).read().decode() for url in self.addresses.values()]
        return {"goal": self.task_id, "text": " ".join(re.findall(r"note:([\w-]+)", "".join(pages)))}


class Recital:
    """Plays the words of its hint."""

    def act(self, turns):
        return [turn.hint.split()[len(turn.history)] for turn in turns]
