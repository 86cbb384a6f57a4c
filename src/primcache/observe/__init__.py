"""What can be seen of calls: events, counters, verbose lines and the reasons for misses."""
