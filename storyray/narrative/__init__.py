"""A DDPG agent that builds narratives from a corpus's events (Chourdakis and Reiss 2017).

Start at `training/ddpg_phase.py`. The task is in `story_state.py`, and the update in `ddpg/`.
Shapes use these letters: B stories, E events, D the width of an event's vector, and W terms.
"""
