"""RMS norm and layer norm, which normalise each row."""
