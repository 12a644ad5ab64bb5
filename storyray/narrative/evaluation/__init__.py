"""Evaluates the narrative agent against baselines and people, which its paper never did."""
