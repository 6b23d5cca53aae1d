"""Only the name by which stored pickles find `restore`."""
