"""The decorator, the session and the epoch. It carries out the protocol's actions."""
