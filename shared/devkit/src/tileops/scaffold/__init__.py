"""The commands that write a new family, and the files of a new op."""
