"""The kernels of attention, by pass.

They share FlashAttention's letters: the scores S = Q K^T, the probabilities P = softmax(S), the output
O = P V, and the log-sum-exp (LSE) of each row of S. A tile is the rows of S that one CTA works on, and a
block is the columns that it takes in one iteration.
"""
