"""`make gpu-check`: mempi's training code on this machine's GPU, with random weights and no network.

It imports only torch, transformers, peft and what they depend on, so it runs from a checkout that is not installed.
"""
