"""`accelerate`: torch's own moves, sent to tritensor with no edit to the code that makes them."""
