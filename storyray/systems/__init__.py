"""Works with either system by name: recipes, opening a run folder, and training with no Ray."""
