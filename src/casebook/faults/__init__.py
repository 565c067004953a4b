"""What chapters, hunts and the survey share: trials, the ruling, the reproducer, the hand-over and the ledger."""
