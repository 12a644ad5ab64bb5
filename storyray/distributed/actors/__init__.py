"""The sampler and scorer actors, and watchdogs for stalls and memory kills."""
