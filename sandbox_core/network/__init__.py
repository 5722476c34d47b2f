"""All that crosses the wall: the proxy, named networks and exposed ports."""
