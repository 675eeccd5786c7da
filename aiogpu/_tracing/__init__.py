"""What a trace is made of: events, the device's clock, rows, and the two ways to show them."""
