"""What the two first-model notebooks share: their data, and the figures and verdict that follow training."""
