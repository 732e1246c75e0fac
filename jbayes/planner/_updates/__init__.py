"""The updates that a plan can hold, one to a file, and what several of them use."""
