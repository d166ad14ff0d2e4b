"""The layers of neural networks and their gradients, which all front ends share."""
