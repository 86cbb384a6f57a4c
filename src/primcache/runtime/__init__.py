"""The one path that every operator call takes: check, key, policy, plan, event."""
