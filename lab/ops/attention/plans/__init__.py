"""Work splits, ours and Ascend's, as rows that people and programs can read."""
