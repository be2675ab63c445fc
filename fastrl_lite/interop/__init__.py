"""Other libraries: pandas, Stable-Baselines3, TorchRL, Minari and matplotlib. Each is imported only when needed."""
