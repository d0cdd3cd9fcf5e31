"""Gymnasium environments and their task suites. Importing this package registers them under `mempi/`."""

import gymnasium

__all__: list[str] = []

gymnasium.register("mempi/Errands-v0", "mempi_envs.text.errands:ErrandsEnv")
gymnasium.register("mempi/ALFWorld-v0", "mempi_envs.text.alfworld:AlfworldEnv")
gymnasium.register("mempi/TextWorld-v0", "mempi_envs.text.textworld:TextworldEnv")
gymnasium.register("mempi/Terminal-v0", "mempi_envs.terminal.chores:make_env")
gymnasium.register("mempi/AgentBenchOS-v0", "mempi_envs.terminal.agentbench:make_os_env")
gymnasium.register("mempi/AgentBenchDB-v0", "mempi_envs.terminal.agentbench:make_db_env")
gymnasium.register("mempi/LifelongOS-v0", "mempi_envs.terminal.lifelong:make_os_env")
gymnasium.register("mempi/LifelongDB-v0", "mempi_envs.terminal.lifelong:make_db_env")
gymnasium.register("mempi/MiniWoB-v0", "mempi_envs.web.miniwob:make_env")
gymnasium.register("mempi/WebArena-v0", "mempi_envs.web.webarena:make_env", nondeterministic=True)
gymnasium.register("mempi/WorkArena-v0", "mempi_envs.web.workarena:make_env", nondeterministic=True)
