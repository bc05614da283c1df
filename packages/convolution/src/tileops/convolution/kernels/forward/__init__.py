"""The convolution and its transpose, which is the gradient of the input."""
