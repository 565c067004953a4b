"""The operator survey: common operators, crossed with the limits at which GPU kernels tend to break."""
