"""Flash attention: one front door, one description of a call, one folder or file a backend."""
