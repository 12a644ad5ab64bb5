"""Scores for text: users' functions, classifiers and the language-model judge."""
