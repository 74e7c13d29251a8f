"""How rewards become a loss: the parts, and the named sets of them."""
