"""The three phases: `mle`, `discriminator` and `adversarial`. Nothing here imports Ray.

Shapes use these letters: B endings, S context tokens, T ending tokens, and P branches of an ending.
"""
