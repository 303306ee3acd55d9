"""Plans the rounds of `prune: auto` and of budgets. Like the scheduler it is pure, but it runs on another thread."""
