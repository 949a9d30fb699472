"""The interface of `torch.optim`: parameter groups, hyperparameters and checkpoints."""
