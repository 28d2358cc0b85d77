"""What the attempts of one run share: preflight, budget and the coordinator."""
