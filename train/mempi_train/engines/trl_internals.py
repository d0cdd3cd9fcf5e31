"""All that mempi imports from TRL beyond its public names. TRL loads slowly, so import this where it is used."""

from trl.generation import vllm_generation
from trl.models.utils import add_hooks, remove_hooks

__all__ = ["add_hooks", "remove_hooks", "vllm_generation"]
