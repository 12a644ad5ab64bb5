"""A DDPG agent that builds narratives from a corpus's events (Chourdakis and Reiss 2017).

    story_state.py      the MDP: its state, action and reward
    environment.py      that MDP as a Gymnasium environment
    ddpg/trainer.py     the DDPG update, whose networks and losses are in ddpg/networks.py
    skipgram.py         the event embeddings, which are trained first

Shapes: B stories, E events, D the width of an event's vector, and W terms.
"""
