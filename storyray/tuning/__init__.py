"""Sweeps on Ray Tune.

A trial is one process that samples, scores and trains in turn, with the same updates as `train`.
Tune thus sees all its resources: no trial starves another, and a stopped one leaves nothing behind.
"""
