"""The agent that runs in each guest (`agent`), and the host's side of the line to it."""
