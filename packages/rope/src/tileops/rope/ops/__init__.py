"""The op classes. Import them from `tileops.rope`."""
