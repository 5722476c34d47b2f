"""Commands that run in a machine. `Jobs` admits one, and its `Job` owns it from then on."""
