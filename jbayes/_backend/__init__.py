"""Running a function over a batch, on any cores, devices and hosts."""
