"""GRU and LSTM layers over padded batches."""
