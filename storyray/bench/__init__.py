"""The benchmarks. Each times storyray and a baseline alternately in one run, and reports ratios."""
