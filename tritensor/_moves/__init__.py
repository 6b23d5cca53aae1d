"""The ops that move data. Each is a public function, a check and a rule, and all take the one route in `route.py`."""
