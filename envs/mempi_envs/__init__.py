"""Gymnasium environments and their task suites. Importing this package registers them under `mempi/`."""

import gymnasium

__all__: list[str] = []

gymnasium.register("mempi/Errands-v0", "mempi_envs.text.errands:ErrandsEnv")
gymnasium.register("mempi/ALFWorld-v0", "mempi_envs.text.alfworld:AlfworldEnv")
gymnasium.register("mempi/TextWorld-v0", "mempi_envs.text.textworld:TextworldEnv")
