"""A digest of an application's code, by which what is derived knows the code that derived it."""
