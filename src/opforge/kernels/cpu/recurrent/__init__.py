"""The staged schedule's drivers, which all cells share, and Viterbi decoding."""
