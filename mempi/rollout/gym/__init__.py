"""The Gymnasium rollout: mempi runs the loop between a suite's environments and an agent."""
