import subprocess
import sys

import pytest

from mempi_configs.command import run_command

TWO_JOBS = """
import gc, sys, weakref
from mempi.runtime.process import importing_libraries

class Model:
    pass

before = gc.get_freeze_count()
with importing_libraries():
    assert not gc.isenabled()
    sys.modules["torch"] = sys
assert gc.isenabled() and gc.get_freeze_count() > before
model = Model()
model.itself, left = model, weakref.ref(model)
with importing_libraries():
    del model
gc.collect()
assert left() is None
"""


def test_the_libraries_are_never_searched_for_garbage_but_an_earlier_jobs_model_is():
    assert subprocess.run([sys.executable, "-c", TWO_JOBS], check=False).returncode == 0


@pytest.mark.parametrize(
    ("command", "experiment", "advice"),
    [
        ("eval", "smoke", "Run mempi-train experiment=smoke"),
        ("eval", "lesson_files,alfworld", "Run mempi-train experiment=alfworld"),
        ("train", "transfer", "Run mempi-eval experiment=transfer"),
    ],
)
def test_the_other_commands_experiment_names_the_way_forward(command, experiment, advice, monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"mempi-{command}", f"experiment={experiment}"])
    with pytest.raises(SystemExit, match=advice):
        run_command(command, print)
