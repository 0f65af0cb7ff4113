"""What the Ascend experiments share: their cases, published times, and how they run."""
