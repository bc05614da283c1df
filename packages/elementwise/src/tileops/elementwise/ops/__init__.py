"""The op classes. Import them from `tileops.elementwise`."""
