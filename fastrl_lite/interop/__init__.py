"""Other libraries: pandas, TensorDict, Minari and plots. Each is imported when it is first used."""
