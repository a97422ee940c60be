"""What to do about a fault: budgets, divergence, rollbacks, hangs and restarts. It imports no torch."""
