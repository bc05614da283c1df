"""What the passes share: launch arguments, sequences, the tile scheduler, masks, and copies."""
