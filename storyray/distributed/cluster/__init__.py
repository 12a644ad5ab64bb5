"""What a cluster has, how the roles fit on it, and whether its nodes are healthy."""
