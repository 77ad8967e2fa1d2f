"""The keys of personal data, and erasing by their destruction. Needs `cryptography`."""
