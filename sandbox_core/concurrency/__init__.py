"""What asynchronous code needs on any operating system: a clock, tasks, locks and progress."""
