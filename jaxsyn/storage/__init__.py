"""Atomic writes, file locks, fingerprints, versioned JSON and result caches."""
