"""`make gpu-check`: mempi on this machine's GPU, with random weights and no network.

It imports only torch, transformers, peft and what they depend on, so it runs from a checkout that is not installed.
The trainer and the server run in processes of their own, and their rows are skipped without their libraries.
"""
