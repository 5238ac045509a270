"""What every package needs: user errors, declared settings and safe file writes."""
