"""Trains well-known PyTorch models through the bridge, and compares everything with PyTorch."""
