"""Reads users' files into stories, splits the stories, and tokenises them."""
