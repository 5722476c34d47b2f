"""Many daemons as one `Host`.

Ray says which hosts there are, which have died, and where a machine should go. It also carries each
side's certificate to the other. All else goes over connections of mutual TLS, so no command, file
or secret passes through Ray, and machines stay usable when Ray's head is lost.

`node` is a daemon's part, and `coordinator` is that of `firecell serve --cluster`. Only the process
`coordinator.ray_driver` and its actors import Ray.
"""
