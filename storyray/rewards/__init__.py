"""Scores for text: users' functions, classifiers, reward models and the language-model judge."""
