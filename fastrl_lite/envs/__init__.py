"""Making envs and stepping them."""

from fastrl_lite._seeding import env_seed
from fastrl_lite.envs.factory import GymTypeTransform, TypeTransformer
from fastrl_lite.envs.gym_stepper import GymStepper
from fastrl_lite.envs.vector_stepper import VectorStepper

__all__ = ["GymStepper", "GymTypeTransform", "TypeTransformer", "VectorStepper", "env_seed"]
