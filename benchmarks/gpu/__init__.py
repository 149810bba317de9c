"""Everything that needs a GPU, as one command: the tests, whole workflows, and timings."""
