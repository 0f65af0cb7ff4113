"""A module's call in a golden run; see docs/models/sign_off.md."""
