_target_: mempi.agents.checks.IdleAgent
action: wait # its answer to everything
