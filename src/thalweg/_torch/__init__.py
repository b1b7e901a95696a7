"""What several packages need of torch, its models and its processes."""
