"""Sweeps on Ray Tune.

A trial is one process that plays every role in turn, with the same updates as `train` makes. So
Tune sees all that a trial uses: none can starve another, and a stopped one leaves nothing behind.
"""
