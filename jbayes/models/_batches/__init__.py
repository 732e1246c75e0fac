"""One model with many data sets: reading them, padding them, and sorting them into buckets of one shape."""
