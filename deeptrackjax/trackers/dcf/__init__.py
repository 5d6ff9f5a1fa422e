"""The trackers fast and robust: a discriminative correlation filter (DCF) with a learned box head."""
