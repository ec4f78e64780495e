"""What all observers share: the open recordings, reversible patches, and fault containment."""
