"""The ROCm release that the guide and scripts/run install. A test holds the guide's commands and stacks.toml to it."""

# From https://rocm.docs.amd.com/projects/ai-ecosystem/en/latest/frameworks/pytorch/install.html, and its twin.
ROCM, ROCM_TORCH, ROCM_TENSORFLOW = "10.2.0", "2.15.0", "2.21.0"
