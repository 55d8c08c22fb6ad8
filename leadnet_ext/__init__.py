"""LeadNet for PyTorch."""
