"""What a policy says of credentials, and where in a request their placeholders may go."""
