"""Putting secrets into requests on their way out, and keeping them out of the responses."""
