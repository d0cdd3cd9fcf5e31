"""Trains a guide for the agent beside this file: python train_guide.py +agent.model=<GGUF file> [option=value ...]"""

import sys

from mempi_train import train

GAMES = [
    "env=textworld_express",
    "+env.params={numLocations:1,numItemsToPutAway:1,includeDoors:0,limitInventorySize:0}",
    "env={train_games:193,validation_games:80,test_games:125,max_steps:4}",  # all that the train and test folds have
]
AGENT = [
    "agent=custom",
    "agent._target_=tidy_agent.TidyAgent",
    "+agent.cache=outputs/commonsense/scores.db",
    "rollout.batch_size=1",  # so that its KV cache serves a whole episode, and then the next in that room
]
# A hint must say to open a closed place, or the agent does not. One that quotes "You open it" makes it skip that step.
HINTS = ["hinter={skip:take,max_steps:2}", "+hinter.observations=false"]
TRAINING = ["collect.temperature=2"]  # in eight tries at 1, it solves 141 of the training games, and at 2, 163
COMPARISON = ["memory.retrieval={method:[bm25,embedding],k:[1,2]}", "compare.baselines=[mempi]"]

train(overrides=[*GAMES, *AGENT, *HINTS, *TRAINING, *COMPARISON, "output_dir=outputs/commonsense/run", *sys.argv[1:]])
