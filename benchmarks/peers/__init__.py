"""The peers' side of each benchmark. The project's environment imports only ``timing``."""
