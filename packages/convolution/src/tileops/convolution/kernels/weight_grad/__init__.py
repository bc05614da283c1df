"""The gradients of the weight and the bias, which are sums over all pixels."""
