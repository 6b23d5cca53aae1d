"""The ops as torch operators, for autograd, tracing and DTensors. Importing anything below here imports torch."""
