_target_: mempi.agents.checks.ReferenceAgent
