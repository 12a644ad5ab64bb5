"""Scores for text: a discriminator with its own tokenizer, classifiers and users' functions."""
