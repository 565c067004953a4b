"""Executes notebooks on stacks, here or through Slurm."""
