"""What the kernels share: the reduction operators, and how threads divide rows and columns."""
