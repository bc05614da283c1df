"""The kernels, in a folder for each kind of norm."""
