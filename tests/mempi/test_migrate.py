"""What earlier releases stored is read in today's shape."""

import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import config

from mempi.runtime import migrate
from mempi.runtime.run_folder import read_config
from mempi.utils.imports import locate
from mempi_configs.keys import changed_options, leaves
from mempi_configs.plugins import takes
from mempi_configs.run_names import folder_for

STORED = Path(__file__).parents[1] / "stored"
FOURTH_RUN = ["experiment=smoke", "guide.lora.rank=1", "max_tasks.test=2", "algo.save_every=1", "seed=1"]


@pytest.mark.parametrize("name", ["run-1", "run-2", "run-3", "run-4"])
def test_every_class_that_a_stored_run_names_exists(name):
    options = leaves(read_config(STORED / name / "config.yaml"))
    targets = {value for key, value in options if key.endswith("._target_") and value}
    assert len(targets) > 5 and all(locate("_target_", target) for target in targets)


def test_the_tables_name_todays_classes_and_their_options():
    assert all(locate("_target_", target) for target in migrate.RENAMED_TARGETS.values())
    for target, added in migrate.ADDED_TO_CLASSES.items():
        assert all(takes(locate("_target_", target), option) for option in added), target


def test_a_newer_option_differs_from_an_older_run_only_if_it_is_changed():
    def changed(*overrides):
        options = asdict(config("experiment=smoke", "guide.lora.rank=2", *overrides))
        return [key for key in changed_options(STORED / "run-1", options) if key.startswith(("agent", "algo", "coll"))]

    assert changed() == [] and changed("agent.length_penalty=1.0") == ["agent.length_penalty"]


def test_a_run_that_an_earlier_release_named_is_found_by_its_options():
    options = [*FOURTH_RUN, "memories=[none,retrieval,distilled,mempi]"]
    folder = Path("outputs/errands-0123456789")
    folder.mkdir(parents=True)
    stored = Path(shutil.copy(STORED / "run-4/config.yaml", folder))
    assert folder_for(config(*options), "errands") != folder  # its user named that folder
    stored.write_text(stored.read_text().replace("output_dir: old", "output_dir: null"))
    assert folder_for(config(*options), "errands") == folder != folder_for(config(*options, "seed=2"), "errands")
