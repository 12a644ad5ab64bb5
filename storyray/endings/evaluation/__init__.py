"""Whether adversarial training helped: metrics, Story Cloze, the verdict and the study."""
