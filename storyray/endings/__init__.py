"""Story endings by adversarial training with Monte Carlo rollouts (Li et al. 2018).

The method is SeqGAN's (Yu et al. 2017), conditioned on a story. Start at `training/adversarial.py`.
"""
