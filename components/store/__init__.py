"""Episode storage: append-only HDF5 datasets with checksums, repair, and Minari and D4RL exchange."""
