"""Records, the precision scope, special functions, variates and the archive."""
