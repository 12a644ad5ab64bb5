"""DDPG as an RLlib algorithm, for any Gymnasium task with bounded continuous actions.

RLlib's own off-policy path spends most of its time in episode buffers and connectors. Here an env
runner returns one array, and one call to the learner makes all of an iteration's updates. The
update itself is `DDPGTrainer.update`, which needs no Ray.
"""

import sys

from storyray.distributed.ddpg.algorithm import DDPG
from storyray.distributed.ddpg.config import DDPGConfig
from storyray.narrative import settings

__all__ = ["DDPG", "DDPGConfig"]

# RLlib's own checkpoints are pickles, and those of format 1 name the settings' class by this path.
# They also name the modules of this package, which therefore cannot move.
sys.modules["storyray.config.narrative"] = settings
