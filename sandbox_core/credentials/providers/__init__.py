"""The providers that come with firecell, one module for each."""
