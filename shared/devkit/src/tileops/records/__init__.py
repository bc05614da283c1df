"""What has run on a GPU, and whether it still is what the sources would launch. No module here is public."""
