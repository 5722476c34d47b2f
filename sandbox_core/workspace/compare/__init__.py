"""The three-way comparison: what a copy may replace, and the records by which it knows."""
