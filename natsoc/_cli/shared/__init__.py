"""What several commands use. No command imports from another command."""
