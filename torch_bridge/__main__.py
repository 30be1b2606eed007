"""`python -m torch_bridge train.py` runs a PyTorch script, unedited, on our wrappers."""

from torch_bridge.nn._launcher import main

if __name__ == "__main__":
    main()
