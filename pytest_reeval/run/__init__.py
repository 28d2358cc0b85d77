"""What the attempts of one run share: preflight, the budget and the coordinator."""
