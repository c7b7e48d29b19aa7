"""The models. `base.py` has their contract, and `build.py` has the table that names them."""
