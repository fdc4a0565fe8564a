"""What `graphc.install()` puts on the path. No module here is imported under this name."""
