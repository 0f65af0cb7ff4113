"""The rules that decide whether outputs agree with the reference; see docs/check/verdicts.md."""
