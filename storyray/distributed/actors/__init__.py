"""The sampler and scorer actors, and what watches over any actor."""
