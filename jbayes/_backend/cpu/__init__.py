"""What makes XLA fast on a CPU. No other back end meets it."""
