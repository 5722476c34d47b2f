"""`firecell token` and `firecell tenant`."""
