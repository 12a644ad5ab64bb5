"""DDPG as an RLlib algorithm, for any Gymnasium task with continuous actions.

RLlib's own off-policy path spends nineteen twentieths of its time in episode buffers and
connectors. Here a runner returns one array, and a learner call makes a whole round's updates.
"""

from storyray.distributed.ddpg.algorithm import DDPG
from storyray.distributed.ddpg.config import DDPGConfig

__all__ = ["DDPG", "DDPGConfig"]
