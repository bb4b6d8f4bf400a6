"""One file for each family, and the layers they share."""
