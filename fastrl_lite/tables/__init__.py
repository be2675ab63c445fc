"""Files as named columns, with one type inference. `base.py` has the interface, and `inference.py` the types."""
