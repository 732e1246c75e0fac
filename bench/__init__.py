"""Speed marks, each measured beside its peer. Run ``python -m bench --help``."""
