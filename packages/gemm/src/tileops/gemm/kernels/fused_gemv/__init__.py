"""One token through a linear layer, with the norm before it and the gate or residual after it."""
