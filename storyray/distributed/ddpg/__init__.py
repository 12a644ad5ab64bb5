"""DDPG as an RLlib algorithm, for any Gymnasium task with bounded continuous actions.

RLlib's own off-policy path spends most of its time in episode buffers and connectors. Here an env
runner returns one array, and one call to the learner makes all of an iteration's updates. The
update itself is `DDPGTrainer.update`, which needs no Ray.
"""

from storyray.distributed.ddpg.algorithm import DDPG
from storyray.distributed.ddpg.config import DDPGConfig

__all__ = ["DDPG", "DDPGConfig"]
