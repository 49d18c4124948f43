"""`hpdaemon demo`: a small job that recovers from a crash, a hang and a corruption."""
