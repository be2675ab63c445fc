"""Other libraries: pandas, TorchRL, Minari and matplotlib. Each is imported when it is first used."""
