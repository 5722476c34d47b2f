"""Who a caller on HTTP is: firecell's own tokens (`accounts`), or an issuer's JWTs (`oauth`)."""
