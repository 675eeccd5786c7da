"""An open device around its core: threads, builds, transfers, failures and closing."""
