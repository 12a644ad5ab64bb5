"""Networks, decoding and rollouts. Outside `huggingface`, the networks need only torch.

Shapes in this package use these letters: B stories, S context tokens, T ending tokens,
M rollouts, P branches for each story, N rows of a decoder state, V vocabulary, E embedding
width and H hidden width.
"""
