"""The programs that run guests, behind one interface. Nothing above asks which one it has.

The interface is `Engine`, which starts guests, `Guest`, which is one of them, and an entry in the
`catalog`. `Engines` chooses among a host's engines. They all share bundles, and the launcher,
which gives each guest's process its namespaces, network and cgroups.

To add an engine, implement those two classes, describe it in the catalog, and add it to the
choice in `engines`. `vmm` has Firecracker and QEMU, and all that only virtual machines need.
`gvisor` has the third.
"""
