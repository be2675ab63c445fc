"""Groups of envs that `VectorStepper` steps together: a list, a vector env, or multi-agent games."""
