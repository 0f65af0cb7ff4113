"""The tile schedulers: which SM computes what. They import no Pallas, and run on any device."""
