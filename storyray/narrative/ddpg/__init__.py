"""DDPG for any Gymnasium task with continuous actions. `distributed/ddpg` runs it on RLlib."""
