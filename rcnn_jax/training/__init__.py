"""The training loop and its infrastructure: sharding, hosts, checkpoints and run directories."""
