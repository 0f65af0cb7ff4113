"""One short script for each question; each writes one table to results/."""
