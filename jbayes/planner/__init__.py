"""From a target's structure to a sweep of the fastest correct updates."""
