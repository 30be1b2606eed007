"""Compares a converted module with PyTorch, and finds the first layer that differs."""

from torch_bridge._verify.compare import verify
from torch_bridge._verify.report import Difference, VerificationReport
