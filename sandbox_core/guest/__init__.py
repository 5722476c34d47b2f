"""The agent that runs in each guest (`agent`), and the host's connection to it."""
