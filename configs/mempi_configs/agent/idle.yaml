_target_: mempi.agents.checks.IdleAgent
