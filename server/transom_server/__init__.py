"""HTTP and the command line. Nothing here computes on a tensor."""
