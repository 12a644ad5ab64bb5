"""The narrative agent's two phases, and its environment."""
