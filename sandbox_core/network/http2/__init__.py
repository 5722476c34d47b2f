"""HTTP/2, toward guests and toward servers."""
