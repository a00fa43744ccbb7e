"""The ``Network`` protocol, one module for each family of networks, and their table by name."""
