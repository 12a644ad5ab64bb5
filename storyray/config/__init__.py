"""Declares and loads settings, and defines those that both systems share."""
