"""The chunked form of the recurrence, for whole sequences of linear attention and of Mamba-2.

In a chunk of 64 tokens, let ``G`` be the running sum of the gates, and ``S`` the state before the chunk::

    P[i, j] = sum(q[i] * k[j] * exp(G[i] - G[j]))   for j <= i
    A[i, j] = sum(k[i] * k[j] * exp(G[i] - G[j]))   for j < i
    N = inverse(I + A beta) A

    R = V - (K exp(G)) S          E = R - N beta R          (without the delta rule, E = V)
    O = (Q exp(G)) S + P beta E   S' = exp(G[-1]) S + (K exp(G[-1] - G))^T beta E

`prepare` finds ``P`` and ``N`` for all chunks at once, and `walk` then carries the state from chunk to chunk.
The backward pass prepares again, walks in both directions, and ends with `gradients` and `finish`.
Only differences of ``G`` that are at most 0 are exponentiated, so no gate is too negative.
"""
