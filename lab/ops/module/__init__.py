"""A module's call in a golden run; see docs/sign_off.md."""
