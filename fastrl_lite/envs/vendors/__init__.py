"""Support for particular env libraries: ALE, EnvPool, and simulators that step tensors."""
