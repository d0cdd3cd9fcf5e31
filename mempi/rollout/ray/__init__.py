"""`rollout.executor=ray`: the worker processes run on the nodes of a Ray cluster.

Each node gets one actor, which starts workers there and relays their calls. Ray is imported only once it is used.
"""
