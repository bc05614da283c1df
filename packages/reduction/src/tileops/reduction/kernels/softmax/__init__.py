"""Softmax, log-softmax and their gradients, and the gradient of log-sum-exp."""
