"""The three discriminators: an LSTM, a pretrained encoder, and a wrapper that retokenises text."""
