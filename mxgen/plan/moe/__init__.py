"""Plans a mixture-of-experts layer."""
