"""The narrative agent's two phases: `skipgram` and `ddpg`. Nothing here imports Ray."""
